"""A compiler process: reads a specialisation a line, caches it, and answers with null or an error."""

import hashlib
import json
import os
import sys
import traceback

from tensorsift_kernels.compiler.specialisation import Specialisation


def _compile(wanted: Specialisation) -> None:
    code, path = wanted.build(), wanted.path
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_bytes(hashlib.sha256(code).digest() + code)
    draft.replace(path)  # Other servers may share the cache.


def main() -> None:
    os.nice(5)  # Calls come first.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        module, name, variant, target = json.loads(line)
        error = None
        try:
            _compile(Specialisation(module, name, tuple(variant), target))
        except OSError as failure:
            error = f"{failure}; set TENSORSIFT_CACHE_DIR to a folder that can be written"
        except Exception:
            error = traceback.format_exc()
        print(json.dumps(error), file=answers, flush=True)


if __name__ == "__main__":
    main()
