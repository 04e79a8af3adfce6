"""The timer, on a made-up CUDA driver with a known clock. It is no evidence about a real GPU."""

import pytest

from precbisect.backends import cuda


class Stream:
    """The first run after a wait starts late, as the host must launch it. Queued runs follow at once."""

    def __init__(self, run_ms, launch_ms):
        self.run_ms, self.launch_ms = run_ms, launch_ms
        self.clock, self.idle, self.stamps, self.runs = 0.0, True, [], 0

    def enqueue(self):
        self.clock += self.run_ms + self.launch_ms * self.idle
        self.idle, self.runs = False, self.runs + 1

    def call(self, function, *arguments):
        if function == "cuEventRecord":
            self.stamps.append(self.clock)
        elif function == "cuEventSynchronize":
            self.idle = True
        elif function == "cuEventElapsedTime":
            arguments[0]._obj.value = self.stamps[-1] - self.stamps[-2]


@pytest.fixture
def timed(monkeypatch):
    def measure(stream):
        monkeypatch.setattr(cuda, "_call", stream.call)
        monkeypatch.setattr(cuda, "_WARM_UP_SECONDS", 0)
        monkeypatch.setattr(cuda, "_TIMING_SECONDS", 0)
        return cuda.median_milliseconds(stream.enqueue, stream=0)

    return measure


@pytest.mark.parametrize("run_ms", [0.1, 0.55, 4.0, 900.0])
def test_the_hosts_launch_delay_is_left_out_to_within_a_percent(timed, run_ms):
    assert timed(Stream(run_ms, launch_ms=0.05)) == pytest.approx(run_ms, rel=0.01)


def test_a_slow_engine_is_not_batched(timed):
    stream = Stream(900.0, launch_ms=0.05)
    timed(stream)
    assert stream.runs == 20


def test_a_run_too_short_for_the_clock_takes_no_time(timed):
    assert timed(Stream(0.0, launch_ms=0.0)) == 0
