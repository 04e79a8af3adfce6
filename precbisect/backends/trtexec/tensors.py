"""The files in which tensors go to trtexec and come back."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from precbisect.common.signature import Array
from precbisect.errors import BuildError

# The shell's * skips names that begin with a dot.
RAW_OUTPUTS = ("*.output.*.raw", ".*.output.*.raw")
_LONGEST_NAME = 160
# From TensorRT 10.13, a file name of over 150 characters keeps only so many at each end.
_KEPT_AT_EACH_END = 73
# TensorRT 8 spells types the first way, and later versions the second.
_DTYPES: dict[str, np.dtype[Any]] = {
    spelling: np.dtype(dtype)
    for dtype, spellings in {
        "float32": "Float fp32",
        "float16": "Half fp16",
        "int64": "Int64 int64",
        "int32": "Int32 int32",
        "int8": "Int8 int8",
        "uint8": "UInt8 uint8",
        "bool": "Bool bool",
    }.items()
    for spelling in spellings.split()
}
_RAW_FILE = re.compile(r"(.*)\.output\.([-\d.]*)\.(\w+)\.raw")
# From TensorRT 10.4, this line comes before the values of an output whose size depends on the data.
_FINAL_SHAPE = r"(?:Final shape is (\S+) reported by the output allocator\.)?"
_DUMPED_INPUT = re.compile(r"Writing file for input binding (.*) \(with datatype (\w+) and")


def engine_dtype(dtype: np.dtype[Any], has_int64: bool) -> np.dtype[Any]:
    """The type that the parser gives an input. trtexec 8 reads a file that is too long without complaint."""
    narrower = {"float64": "float32"} | ({} if has_int64 else {"int64": "int32"})
    return np.dtype(narrower.get(dtype.name, dtype.name))


def write_input(path: Path, array: Array, dtype: np.dtype[Any]) -> None:
    # trtexec gives an empty tensor one byte, and wants to fill it.
    path.write_bytes(array.astype(dtype).tobytes() or b"\0")


def input_dtypes(log: str) -> dict[str, np.dtype[Any]]:
    """The engine's input types, which only a run with raw outputs tells."""
    return {name: _DTYPES[dtype] for name, dtype in _DUMPED_INPUT.findall(log) if dtype in _DTYPES}


def _stem(name: str) -> str:
    return re.sub(rb"[^\w.,-]", b"_", name.encode()).decode()


def have_raw_files(names: Sequence[str]) -> bool:
    """Whether each output gets a file of its own, on a file system that ignores case too."""
    stems = {_stem(name).lower() for name in names}
    return len(stems) == len(set(names)) and all(len(stem) <= _LONGEST_NAME for stem in stems)


def read_raw(folder: Path, names: Iterable[str]) -> dict[str, Array] | None:
    """None unless each output has a file with its whole tensor, which one of data-dependent size has not."""
    by_stem = {_stem(name): name for name in names}
    outputs = {}
    for path in folder.iterdir():
        if (found := _RAW_FILE.fullmatch(path.name)) and (name := _owner(found, by_stem)) is not None:
            shape, dtype = _sizes(found[2]), _DTYPES.get(found[3])
            if dtype is None or -1 in shape or path.stat().st_size != math.prod(shape) * dtype.itemsize:
                return None
            outputs[name] = np.fromfile(path, dtype).reshape(shape)
    return outputs if len(outputs) == len(by_stem) else None


def _owner(file: re.Match[str], by_stem: Mapping[str, str]) -> str | None:
    """The output that a raw file is named after, unless its name was cut and now fits several."""
    if file[1] in by_stem:
        return by_stem[file[1]]
    start, end = file[0][:_KEPT_AT_EACH_END], file[1][_KEPT_AT_EACH_END + len("...") :]
    if file[0] != f"{start}...{file[0][-_KEPT_AT_EACH_END:]}":
        return None
    fitting = [name for stem, name in by_stem.items() if stem.startswith(start) and stem.endswith(end)]
    return fitting[0] if len(fitting) == 1 else None


def read_json(path: Path, dtypes: dict[str, np.dtype[Any]]) -> dict[str, Array]:
    """It is JSON in name only: names are not escaped, and NaN is spelled as the C library likes."""
    text = path.read_bytes().decode(errors="replace").replace("\r\n", "\n")
    outputs = {}
    for name, dtype in dtypes.items():
        header = rf'"name" : "{re.escape(name)}"\s*, "dimensions" : "([^"]*)"\s*, "values" : '
        if not (found := re.search(rf"{header}\[\s*{_FINAL_SHAPE}([^\]]*)\]", text)):
            continue
        shape = _sizes(found[2] or found[1])
        words = re.sub(r"nan\(\w*\)", "nan", found[3]).replace(",", " ").split()
        try:
            values = np.array(words, np.int64 if dtype.kind in "iub" else np.float64)
            if -1 not in shape or values.size:
                outputs[name] = values.reshape(shape).astype(dtype)
                continue
        except ValueError:
            pass
        raise BuildError(
            f"trtexec did not write the values of the output '{name}', of shape {shape}. Before TensorRT "
            "10.4 it cannot where the size depends on the data. Use the backend 'tensorrt', or end the "
            "model before that output."
        )
    return outputs


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))
