"""How many builders a search starts on this machine, if the user does not say."""

import os
import sys
from pathlib import Path

from precbisect.backends import cuda
from precbisect.common.options import Limits
from precbisect.errors import BackendError
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions

# The plan's engine, the two that it is timed against, and one more.
_MOST_JOBS = 4
_CORES_PER_JOB = 4
# A transformer's long build is mostly compiling, but a builder times hundreds of kernels for each Conv.
# Builders that do so side by side wait for each other, and choose slower kernels.
_MOST_CONVS = 4
# TensorRT 8.6 took 4.2 GiB for a small model, and up to 8.6 GiB for 0.4 GiB of weights.
_BUILDER_BYTES, _COPIES_OF_WEIGHTS = 4 << 30, 12
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def jobs_for(model: Model, limits: Limits, options: BuildOptions) -> int:
    convs = sum(node.op_type.startswith("Conv") for node in model.nodes.values())
    # Spare builders spend builds on guesses, and would replace each other's timings in the user's file.
    if limits.max_builds < Limits.max_builds or options.timing_cache:
        return 1
    if sys.platform != "linux" or convs > _MOST_CONVS:
        return 1
    need = _BUILDER_BYTES + _COPIES_OF_WEIGHTS * model.weight_bytes
    jobs = min(_MOST_JOBS, len(os.sched_getaffinity(0)) // _CORES_PER_JOB, _host_bytes() // 2 // need)
    try:
        return max(1, min(jobs, cuda.memory_bytes() // need)) if jobs > 1 else 1
    except BackendError:
        return 1


def _host_bytes() -> int:
    limits = (Path(name).read_text().strip() for name in _CONTAINER_LIMITS if os.access(name, os.R_OK))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])
