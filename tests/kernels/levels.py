"""Runs a sample of the kernel tests on vector levels below the host's: `python -m tests.kernels.levels`.

Kernels compile on first use, and that takes nearly all the time. So the sample has a few tests of every op,
mostly on one dtype. Each level compiles one kernel at a time, so the levels run side by side.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorsift_kernels.cpu.runtime.target import supported_levels

FOLDER = Path(__file__).parent
LEVELS = ("avx2", "generic")
EMULATED = "shadows on emulated VNNI"  # For a host that lacks it.
#: For each op's test module, the tests to run, as an expression for pytest's `-k`.
SAMPLE = {
    "test_cast.py": "(every_pair or round_once or widens_exactly) and (float16 or float32 or int32)",
    "test_compaction.py": "match or cond_take or nonzero",
    "test_compare.py": "(every_relation or every_scale) and float32",
    "test_arithmetic.py": "float32 or float16 or int32",
    "test_copy.py": "u4 or (skip_or_reverse and u1)",
    "test_embedding_bag.py": "bfloat16",
    "test_gather.py": "u4 or beyond_the_cache",
    "test_indices.py": "flatten or bad_coordinate",
    "test_isin.py": "few_values and u4",
    "test_keys.py": "changes",
    "test_masked_sum.py": "every_choice_of_axes and float32",
    "test_reduce.py": "every_dtype and float32",
    "test_scatter.py": "(every_dtype or few_targets) and (float32 or add-float16)",
    "test_search.py": "float32 or masked_search or whole_numbers",
    "test_shadow.py": "test_",
    "test_slices.py": "search or gather",
    "test_topk.py": "float32 or order_and_ties or masks_of_any_layout or most_kept",
    "test_where.py": "u4",
}
SETTING = "cpu3-eager"  # Splits and streams even small inputs.


def selection():
    """The `-k` expression for the whole sample."""
    by_module = (f"({module} and ({tests}))" for module, tests in SAMPLE.items())
    return f"{SETTING} and ({' or '.join(by_module)})"


def run_sample(level):
    options = ["--level", level, "-k", selection(), FOLDER]
    if level == EMULATED:
        options = ["--emulate-vnni", "-k", SETTING, FOLDER / "test_shadow.py"]
    command = [sys.executable, "-m", "pytest", "-q", *options]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"--- {level}\n{run.stdout}", end="", flush=True)
    return run.returncode


def main():
    own, *lower = supported_levels()
    for level in LEVELS:
        if level not in lower:
            print(f"--- {level}: skipped;", "`make test` covers it" if level == own else "this host lacks it")
    levels = [level for level in LEVELS if level in lower] + [EMULATED] * (own != "avx512")
    with ThreadPoolExecutor() as threads:
        return int(any(list(threads.map(run_sample, levels))))


if __name__ == "__main__":
    sys.exit(main())
