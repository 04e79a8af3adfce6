"""How every process that is timed on a GPU starts."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def run_cold(command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[bytes]:
    """With an empty cache of compiled kernels, so that no process gains from the one before it."""
    with tempfile.TemporaryDirectory() as cache:
        return subprocess.run(command, env=os.environ | {"CUDA_CACHE_PATH": cache}, **options)
