"""How much sample data is accepted. Every sample stays in memory and runs in many trials."""

from dataclasses import dataclass

from precbisect.errors import SampleError

MAX_SAMPLES = 10_000
MAX_SAMPLE_BYTES = 4 << 30
MAX_TOTAL_BYTES = 8 << 30


def require_room(size: int, subject: str) -> None:
    if size > MAX_TOTAL_BYTES:
        raise SampleError(
            f"{subject} would take the samples to {size:,} bytes; the limit is {MAX_TOTAL_BYTES:,}. "
            "Pass fewer or smaller samples."
        )


def require_count(count: int, subject: str) -> None:
    if count > MAX_SAMPLES:
        raise SampleError(
            f"{subject} goes past the limit of {MAX_SAMPLES:,} samples. Pass fewer; a few dozen are "
            "usually enough, and itertools.islice ends an endless loader."
        )


@dataclass
class Budget:
    """What has been taken so far. It is charged before the memory is."""

    count: int = 0
    size: int = 0

    def charge(self, count: int, bytes_each: int, subject: str) -> None:
        self.charge_bytes(count, bytes_each, subject)
        self.count += count
        require_count(self.count, subject)

    def charge_bytes(self, count: int, bytes_each: int, subject: str) -> None:
        """For parts of samples, which may be spread over several files and so cannot be counted."""
        if bytes_each > MAX_SAMPLE_BYTES:
            raise SampleError(
                f"{subject} needs {bytes_each:,} bytes for one sample; the limit is {MAX_SAMPLE_BYTES:,}. "
                "Use a smaller shape."
            )
        self.size += count * bytes_each
        require_room(self.size, subject)
