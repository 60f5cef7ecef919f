"""Checks of the PTX and the machine code of every specialisation."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.cuda.backend import CudaBackend
from tensorsift_kernels.cuda.runtime import driver
from tensorsift_kernels.scheduling import usable_cores
from tests.cuda.backends import TOOLKIT

MOST_SPECIALISATIONS = 130  # Each adds about half a second to a first start.
FIGURES = {
    "registers": r"Used (\d+) registers",
    "shared": r"(\d+) bytes smem",
    "stack": r"(\d+) bytes stack frame",
    "spills": r"(\d+) bytes spill stores",
}


@pytest.fixture(scope="module")
def ptx():
    return {
        str(specialisation): COMPILE_POOL.fetch(specialisation).decode()
        for specialisation in CudaBackend.specialisations()
    }


def variants(ptx, *kernels):
    found = {name: text for name, text in ptx.items() if name.partition("[")[0] in kernels}
    assert {name.partition("[")[0] for name in found} == set(kernels)
    return found.items()


def test_specialisations_are_few(ptx):
    assert len(CudaBackend.specialisations()) == len(ptx) <= MOST_SPECIALISATIONS


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_becomes_a_cubin_without_spills(ptx, architecture, tmp_path, capsys):
    def assemble(name):
        source, cubin = tmp_path / f"{name}.ptx", tmp_path / f"{name}.cubin"
        source.write_text(ptx[name])
        command = [TOOLKIT / "bin" / "ptxas", "-v", f"-arch={architecture}", source, "-o", cubin]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert cubin.read_bytes().startswith(b"\x7fELF")
        found = {figure: re.findall(pattern, run.stderr) for figure, pattern in FIGURES.items()}
        assert found["spills"], run.stderr
        return {figure: sum(map(int, numbers)) for figure, numbers in found.items()}

    with ThreadPoolExecutor(usable_cores()) as pool:
        report = dict(zip(sorted(ptx), pool.map(assemble, sorted(ptx)), strict=True))
    with capsys.disabled():
        print(f"\n{architecture:48}", *(f"{figure:>9}" for figure in FIGURES))
        for name, figures in report.items():
            print(f"{name:48}", *(f"{number:9}" for number in figures.values()))
    assert [name for name, figures in report.items() if figures["spills"] or figures["stack"]] == []


def test_the_driver_loads_every_kernel(ptx, device):
    """The runner refuses an instruction that it does not know, even on a path that no test takes."""
    device.backend.synchronize()  # Binds this thread.
    assert all(driver.query("cuModuleLoadData", text.encode()) for text in ptx.values())


def test_look_back_polls_with_coherent_loads(ptx):
    """Checked in the PTX, since the runner has no caches to go stale."""
    for name, text in variants(ptx, "compact._compact", "radix_sort._sum_counts"):
        assert text.count("ld.relaxed.gpu") >= 1, name
        assert text.count("st.relaxed.gpu") >= 2, name
        assert "ld.global.nc" not in text, name


def test_streaming_kernels_access_16_bytes(ptx):
    wide = r"\.global\.(v4\.[bfu]32|v2\.[bfu]64)"
    for name, text in variants(ptx, "copy._copy", "where._where", "gather._gather_rows"):
        assert re.search("ld" + wide, text), name
        assert re.search("st" + wide, text), name
    for name, text in variants(ptx, "compact._compact"):
        assert re.search("ld" + wide, text), name
    for name, text in variants(ptx, "gather_elements.gather_items_kernel"):
        assert re.search("st" + wide, text), name


def test_no_integer_passes_through_a_float(ptx):
    """Numba makes a float64 of a variable that holds both a signed integer and a uint64."""
    assert [name for name, text in ptx.items() if re.search(r"cvt\.rzi\.[su]\d+\.f64", text)] == []


def test_denormals_are_never_flushed(ptx):
    assert [name for name, text in ptx.items() if ".ftz" in text] == []
