"""Long measurements. Run one with `python -m benchmarks.NAME DATA_DIRECTORY`."""

import os

# Every measured program gets one BLAS thread, as calibd's own commands do.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
