"""One reader for each kind of sample file. None of them unpickles anything.

Without `values`, a reader looks only at headers, and gives arrays of the right shapes that take no memory.
"""

import base64
import io
import json
import math
import re
import runpy
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib import format as npy
from onnx import TensorProto, numpy_helper
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from precbisect.common.files import importing_from
from precbisect.common.signature import Array, Shape, TensorSpec
from precbisect.errors import PrecbisectError, SampleError
from precbisect.samples.limits import require_count, require_room
from precbisect.samples.shapes import describe, fixed

_LFS_POINTER = b"version https://git-lfs"
# What the readers raise between them on damaged bytes.
_DAMAGE = (ValueError, TypeError, EOFError, SyntaxError, TokenError, RuntimeError, OverflowError)
_OWN_ERRORS = (zipfile.BadZipFile, zlib.error, DecodeError, SafetensorError)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[IO[bytes]]:
    """Open a sample file, and report whatever goes wrong while it is read as a fault of that file."""
    try:
        with path.open("rb") as file:
            if not (start := file.read(len(_LFS_POINTER))):
                raise SampleError(f"The sample file '{path}' is empty. Save it again.")
            if start == _LFS_POINTER:
                raise SampleError(f"'{path}' is a Git LFS pointer, not the data. Run `git lfs pull`.")
            require_room(path.stat().st_size, f"'{path}'")
            file.seek(0)
            yield file
    except OSError as error:
        raise SampleError(f"Cannot read '{path}': {error.strerror or error}. Check the file.") from error
    except (*_DAMAGE, *_OWN_ERRORS) as error:
        raise SampleError(f"'{path}' is not a valid {kind} file: {error}. Save it again.") from error


def read_npy(path: Path, values: bool) -> Array:
    with reading(path, ".npy") as file:
        return _array(file, path.stat().st_size, f"'{path}'", values)


def read_npz(path: Path, values: bool) -> list[Array | dict[str, Array]]:
    """One dict, or the bare arrays of an archive saved without key names."""
    with reading(path, ".npz") as file:
        arrays = _archive(file, f"'{path}'", values)
    if not arrays:
        raise SampleError(f"'{path}' holds no arrays. Save it with numpy.savez(file, **inputs).")
    return list(arrays.values()) if all(re.fullmatch(r"arr_\d+", name) for name in arrays) else [arrays]


def read_safetensors(path: Path, values: bool) -> dict[str, Array]:
    with reading(path, ".safetensors"):
        if not values:
            with safe_open(path, "numpy") as file:
                names = file.keys()
                return {name: _outline(file.get_slice(name).get_shape()) for name in names}
        try:
            return load_file(path)
        except AttributeError as error:
            raise SampleError(f"'{path}' holds a type that NumPy lacks: {error}. Save it as FP32.") from error


def read_tensor_proto(path: Path) -> tuple[str, Array]:
    """The name, which may be empty, and the values of a tensor as the ONNX model zoo stores it."""
    with reading(path, "ONNX tensor") as file:
        tensor = onnx.load_tensor_from_string(file.read())
        if not tensor.data_type or tensor.data_type not in TensorProto.DataType.values():
            raise SampleError(f"'{path}' holds no ONNX tensor. Write it with onnx.save_tensor.")
        if tensor.data_location == TensorProto.EXTERNAL:
            raise SampleError(f"'{path}' keeps its values in another file. Save them in the tensor itself.")
        return tensor.name, numpy_helper.to_array(tensor)


def read_raw(path: Path, spec: TensorSpec, known: Sequence[Shape], values: bool) -> Array:
    """Bytes as trtexec reads them: one sample, in the input's own type and C order."""
    with reading(path, "raw") as file:
        if spec.dtype.kind in "OSU":
            raise SampleError(
                f"'{path}' is raw data, but input '{spec.name}' holds strings. Use a .npy file."
            )
        size = path.stat().st_size
        shape = _raw_shape(size, spec, known)
        if shape is None:
            need = (
                f"{math.prod(known[0]) * spec.dtype.itemsize:,} bytes at {known[0]}" if known else "its shape"
            )
            raise SampleError(
                f"'{path}' has {size:,} bytes, but input '{spec.name}', {spec.dtype} {describe(spec)}, needs "
                f"{need}. Write one sample of that type, give a dynamic shape with --opt-shapes, or use .npy."
            )
        return np.frombuffer(file.read(), spec.dtype).reshape(shape) if values else _outline(shape)


def read_json(path: Path) -> list[Any]:
    """What Polygraphy's --save-inputs writes. Its own loader would hand tensors to torch.load."""

    def decode(entry: dict[str, Any]) -> Any:
        kind = entry.get("polygraphy_class")
        if kind == "ndarray" or "__polygraphy_encoded_ndarray" in entry:
            data = base64.b64decode(entry.get("array", ""), validate=True)
            if data.startswith(npy.MAGIC_PREFIX):
                return _array(io.BytesIO(data), len(data), f"An array in '{path}'")
            # Older releases wrap each array in an archive of its own.
            (array,) = _archive(io.BytesIO(data), f"'{path}'").values()
            return array
        if kind == "Tensor":
            raise SampleError(
                f"'{path}' holds pickled PyTorch tensors, which are never loaded, since a pickle can run "
                "code. Save the inputs as NumPy arrays."
            )
        if kind is not None:
            raise SampleError(f"'{path}' holds Polygraphy's {kind}, not inputs. Write it with --save-inputs.")
        return entry

    with reading(path, "JSON") as file:
        document = json.load(file, object_hook=decode)
    several = isinstance(document, list) and all(isinstance(item, dict | np.ndarray) for item in document)
    return list(document) if several else [document]


def run_script(path: Path, function: str) -> Iterator[Any]:
    """What a Polygraphy data-loader script yields. As there, it may import the modules beside it."""
    try:
        with importing_from(path.resolve().parent):
            load = runpy.run_path(str(path)).get(function)
            if not callable(load):
                raise SampleError(
                    f"The script '{path}' has no function '{function}'. Define it to yield dicts of arrays, "
                    f"or name another as '{path}:FUNCTION'."
                )
            loaded = load()
            yield from [loaded] if hasattr(loaded, "keys") or hasattr(loaded, "__array__") else loaded
    except PrecbisectError:
        raise
    except (Exception, SystemExit) as error:
        raise SampleError(
            f"The script '{path}' raised {type(error).__name__}: {error}. "
            f"Mend it so that {function}() yields dicts of arrays."
        ) from error


def _archive(file: IO[bytes], subject: str, values: bool = True) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        require_count(len(members), subject)
        require_room(sum(member.file_size for member in members), subject)
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                arrays[name] = _array(stream, member.file_size, f"The array '{name}' in {subject}", values)
    return arrays


def _array(file: IO[bytes], size: int, subject: str, values: bool = True) -> Array:
    """Read .npy data, once its header is known to ask for no more than the `size` bytes that exist."""
    pickled = SampleError(
        f"{subject} is pickled, and is never loaded, since a pickle can run code. Save plain arrays with "
        "numpy.savez(file, **inputs), one file for each sample if their shapes differ."
    )
    if file.read(1) == b"\x80":
        raise pickled
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise pickled
    if (needed := math.prod(shape) * dtype.itemsize) > (left := size - file.tell()):
        raise SampleError(
            f"{subject} is truncated: {dtype} {shape} needs {needed:,} bytes, and it has {left:,}. "
            "Copy or save it again."
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=False) if values else _outline(shape)


def _outline(shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.False_, shape)


def _raw_shape(size: int, spec: TensorSpec, known: Sequence[Shape]) -> Shape | None:
    for shape in known:
        if math.prod(shape) * spec.dtype.itemsize == size:
            return shape
    sizes = [fixed(dimension) for dimension in spec.shape or ()]
    step = math.prod(each for each in sizes if each is not None) * spec.dtype.itemsize
    if sizes.count(None) != 1 or not step or size % step:
        return None
    return tuple(size // step if each is None else each for each in sizes)
