"""The benchmark. `python -m benchmarks --help` says how to run it, and docs/performance.md what it does."""

import os

# These are read when the peers are imported. A pool that spins after its work slows the next contender, and
# huge pages give PyTorch the allocator that NumPy already has.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
