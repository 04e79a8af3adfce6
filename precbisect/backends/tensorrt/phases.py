"""The builder's own account of what it is doing."""

import threading
import time
from typing import Any

from precbisect.common.options import Progress

# Deeper phases are single kernels, by the thousand.
_LEVELS = 2
_QUIET_SECONDS = 2.0


class Phases:
    """Reports the outer phases that are under way. The builder may call it from several threads."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        # For each phase under way: its depth, its present step and its number of steps.
        self._open: dict[str, tuple[int, int, int]] = {}
        self._next_report = 0.0
        self._lock = threading.Lock()

    def phase_start(self, name: str, parent: str | None, steps: int) -> None:
        with self._lock:
            self._open[name] = (self._open[parent][0] + 1 if parent in self._open else 0, 1, steps)
            self._report()

    def step_complete(self, name: str, step: int) -> bool:
        with self._lock:
            if name in self._open:
                depth, _, steps = self._open[name]
                self._open[name] = (depth, min(step + 2, steps), steps)
            self._report()
        return True

    def phase_finish(self, name: str) -> None:
        with self._lock:
            self._open.pop(name, None)

    def _report(self) -> None:
        if self._open and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _QUIET_SECONDS
            shown = [f"{name} ({at}/{steps})" for name, (d, at, steps) in self._open.items() if d < _LEVELS]
            self._progress(f"TensorRT: {' > '.join(shown)}")


def monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(Phases, trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            Phases.__init__(self, progress)
            trt.IProgressMonitor.__init__(self)

    return Monitor()
