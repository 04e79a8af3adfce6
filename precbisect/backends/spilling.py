"""A list of each sample's tensors that goes to disk once it outgrows its share of memory."""

import mmap
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from precbisect.common.files import writing
from precbisect.common.signature import Array, Tensors


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class SpillingList(Sequence[dict[str, Array]]):
    """A tensor on disk is mapped, read-only, for as long as its reader holds it."""

    def __init__(self, memory_bytes: int) -> None:
        self._spare_bytes = memory_bytes
        self._items: list[dict[str, Array | _Stored]] = []

    def append(self, tensors: Tensors) -> None:
        self._items.append({name: self._keep(value) for name, value in tensors.items()})

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Picked(self, range(len(self))[index])
        item = self._items[index]
        stored = any(isinstance(value, _Stored) for value in item.values())
        file = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if stored else b""
        return {
            name: np.ndarray(v.shape, v.dtype, file, v.offset) if isinstance(v, _Stored) else v
            for name, v in item.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine cannot read the file."""
        return list, ([{name: value.copy() for name, value in item.items()} for item in self],)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="precbisect-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _keep(self, value: Array) -> Array | _Stored:
        if value.nbytes <= max(self._spare_bytes, mmap.PAGESIZE) or value.dtype.kind in "OT":
            self._spare_bytes -= value.nbytes
            # The original may lie in a far larger block of ONNX Runtime's arena.
            return value.copy()
        with writing(Path(tempfile.gettempdir())):
            end = self._file.tell()
            offset = self._file.seek(end + -end % mmap.PAGESIZE)
            self._file.write(value.reshape(-1).view(np.uint8).data)
            self._file.flush()
        return _Stored(value.shape, value.dtype, offset)


class Picked(Sequence[Tensors]):
    """Some of the items, each fetched when it is read, so that those on disk are not all mapped at once."""

    def __init__(self, items: Sequence[Tensors], places: Sequence[int]) -> None:
        self._items, self._places = items, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        place = self._places[index]
        return Picked(self._items, place) if isinstance(index, slice) else self._items[place]
