"""Benchmarks of tensorsift against other libraries, its *peers*.

`python -m benchmarks --help` says how to run them, and docs/performance.md describes the method.
"""

import os

# The peers read these variables on import. The first two stop their thread pools from spinning when idle,
# which would slow the next contender. The third gives PyTorch huge pages, which NumPy already uses.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
