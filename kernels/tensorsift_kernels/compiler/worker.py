"""The compiler process.

It reads one JSON specialisation per line, compiles it into the cache, and replies with null or an error.
"""

import fcntl
import hashlib
import json
import os
import signal
import sys
import traceback

from tensorsift_kernels.compiler.pool import read_cached
from tensorsift_kernels.compiler.specialisation import Specialisation


def _compile(spec: Specialisation) -> None:
    """Compile `spec` into the cache.

    Servers may share the cache. A lock on the temporary file lets one compile while the others wait.
    """
    path = spec.path
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.draft")
    with temporary.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if read_cached(spec) is not None:
            temporary.unlink(missing_ok=True)
            return
        code = spec.build()
        file.truncate(0)
        file.write(hashlib.sha256(code).digest() + code)
        file.flush()
        temporary.replace(path)


def main() -> None:
    os.nice(5)  # Serving calls has priority.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit quietly if the parent has exited.
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        module, name, variant, target = json.loads(line)
        error = None
        try:
            _compile(Specialisation(module, name, tuple(variant), target))
        except OSError as failure:
            error = f"{failure}; set TENSORSIFT_CACHE_DIR to a folder that can be written"
        except Exception:
            error = traceback.format_exc()
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    main()
