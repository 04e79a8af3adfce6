"""Samples' tensors that go to disk once they outgrow their share of memory."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from precbisect.common.files import writing
from precbisect.common.options import Limits
from precbisect.common.signature import Array, Tensors


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    size: int


class _File:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="precbisect-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, value: Array) -> _Stored:
        end = self._file.tell()
        offset = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
        self._file.write(value.reshape(-1).view(np.uint8).data)
        self._file.flush()
        return _Stored(value.shape, value.dtype, offset, value.nbytes)

    def map(self, stored: _Stored) -> Array:
        mapped = mmap.mmap(self._file.fileno(), stored.size, access=mmap.ACCESS_READ, offset=stored.offset)
        return np.ndarray(stored.shape, stored.dtype, mapped)


class _Spilled(Mapping[str, Array]):
    """Each tensor on disk is mapped, read-only, for as long as its reader holds it."""

    def __init__(self, file: _File, tensors: Tensors) -> None:
        self._file = file
        self._values = {
            name: value.copy() if _stays_in_memory(value) else file.write(value)
            for name, value in tensors.items()
        }

    def __getitem__(self, name: str) -> Array:
        value = self._values[name]
        return self._file.map(value) if isinstance(value, _Stored) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine cannot read the file."""
        return dict, ([(name, value.copy()) for name, value in self.items()],)


def _stays_in_memory(value: Array) -> bool:
    return value.nbytes <= mmap.PAGESIZE or value.dtype.kind in "OT"


class Spiller:
    """Keeps tensors in memory while they fit a quarter of the budget, and otherwise on disk."""

    def __init__(self, limits: Limits) -> None:
        self._spare_bytes = (limits.memory_mib << 20) // 4

    def keep(self, tensors: Tensors) -> Tensors:
        if (size := sum(value.nbytes for value in tensors.values())) > self._spare_bytes:
            with writing(Path(tempfile.gettempdir())):
                return _Spilled(self._file, tensors)
        self._spare_bytes -= size
        # An original may lie in a far larger block of ONNX Runtime's arena.
        return {name: value.copy() for name, value in tensors.items()}

    @cached_property
    def _file(self) -> _File:
        return _File()
