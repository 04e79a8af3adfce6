"""From a file or an in-memory model to a skeleton and its weights."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, helper, numpy_helper

from precbisect.common.files import reading
from precbisect.common.signature import Array
from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.protos import Weights

MAX_SUBGRAPH_DEPTH = 24
_LFS_POINTER = b"version https://git-lfs"


def read_model(source: Any) -> tuple[str, ModelProto, Weights, list[Path]]:
    """Return the model's name, skeleton, weights and files. `source` is left as it was."""
    folders: list[Path] = []
    files: list[Path] = []
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        name, proto, files = path.name, _parse(path), [path.absolute()]
        # A model hub's cache links the model and its data into one other folder.
        folders = [path.absolute().parent.resolve(), path.resolve().parent]
    elif isinstance(source, ModelProto):
        name, proto = source.graph.name or "model", protos.copy_of(source)
    elif type(source).__module__.startswith("onnx_graphsurgeon"):
        import onnx_graphsurgeon

        name, proto = source.name or "model", onnx_graphsurgeon.export_onnx(source)
    else:
        raise ModelError(
            f"The model is a {type(source).__name__}. Pass a path, an onnx.ModelProto or a gs.Graph. A "
            "torch.nn.Module is taken only together with inputs."
        )
    if not (proto.graph.output and proto.opset_import):
        raise ModelError(
            f"'{name}' has no graph outputs or no opset, so it is truncated or is not ONNX. Export it again."
        )
    _check_depth(proto.graph, name, 0)
    weights: Weights = {}
    maps: dict[Path, Array] = {}
    for tensor in protos.all_tensors(proto):
        try:
            if protos.is_detached(tensor):
                protos.store(tensor, _external_array(tensor, name, folders, maps), weights)
            elif _is_plain(tensor):
                protos.store(tensor, numpy_helper.to_array(tensor), weights)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(
                f"The tensor '{tensor.name}' of '{name}' is damaged: {error}. Export the model again."
            ) from error
    _check_text(proto, name)
    # Protobuf frees cleared fields only with the whole message.
    return name, ModelProto.FromString(proto.SerializeToString()), weights, [*files, *maps]


def _parse(path: Path) -> ModelProto:
    with reading("model", path, ModelError, "Check the path of the .onnx file"):
        content = path.read_bytes()
    if not content:
        raise ModelError(f"The model '{path}' is empty. Export or download it again.")
    _refuse_lfs_pointer(path, content[: len(_LFS_POINTER)])
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ModelError(
            f"The model '{path}' is truncated, is not ONNX, or nests subgraphs more than "
            f"{MAX_SUBGRAPH_DEPTH} deep. Export or download it again."
        ) from error


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start == _LFS_POINTER:
        raise ModelError(f"'{path}' is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _check_depth(graph: onnx.GraphProto, name: str, depth: int) -> None:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise ModelError(
            f"'{name}' nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep. Flatten its control flow."
        )
    for node in graph.node:
        for _, inner in protos.subgraphs(node):
            _check_depth(inner, name, depth + 1)


def _check_text(message: Message, name: str) -> None:
    """Protobuf hands back bytes, rather than fail, for a string that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                if isinstance(item, Message):
                    _check_text(item, name)
                elif isinstance(item, bytes):
                    raise ModelError(
                        f"'{name}' is damaged: the text {item[:60]!r} in it is not UTF-8. "
                        "Export or download it again."
                    )


def _is_plain(tensor: TensorProto) -> bool:
    """Whether each element takes a whole number of bytes. An attribute reference has no type."""
    if tensor.data_type in (TensorProto.STRING, TensorProto.UNDEFINED):
        return False
    return ir.DataType(tensor.data_type).bitwidth >= 8


def _external_array(tensor: TensorProto, name: str, folders: list[Path], maps: dict[Path, Array]) -> Array:
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    subject = f"'{name}' keeps the tensor '{tensor.name}' in '{location}'"
    if not folders:
        raise ModelError(f"{subject}, which was not loaded. Pass the model's path instead.")
    if not _is_plain(tensor):
        raise ModelError(f"{subject} as packed sub-byte values, so it is quantized. Use the FP32 export.")
    path = (folders[0] / location).resolve()
    written = Path(os.path.normpath(folders[0] / location))
    if not (written.is_relative_to(folders[0]) and any(path.is_relative_to(folder) for folder in folders)):
        raise ModelError(f"{subject}, which is outside the model's folder. Save the data beside the model.")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    start = int(where.get("offset", 0))
    end = start + math.prod(tensor.dims) * dtype.itemsize
    if path not in maps:
        try:
            maps[path] = (
                np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)
            )
        except OSError as error:
            raise ModelError(f"{subject}: {error.strerror}. Put that file beside the model.") from error
        _refuse_lfs_pointer(path, maps[path][: len(_LFS_POINTER)].tobytes())
    if start < 0 or end > maps[path].size:
        raise ModelError(
            f"{subject} at bytes {start:,} to {end:,}, but that file has {maps[path].size:,}. Copy it again."
        )
    return np.require(maps[path][start:end].view(dtype).reshape(tensor.dims), requirements="A")
