"""From a skeleton and its weights back to an ONNX file."""

from pathlib import Path

import numpy as np
from onnx import ModelProto

from precbisect.graph import protos
from precbisect.graph.protos import Weights

# Protobuf ends at 2 GiB, and a single file costs two more copies of the weights in memory.
SINGLE_FILE_BYTES = 1 << 30
_ALIGNMENT = 64


def with_weights(skeleton: ModelProto, weights: Weights) -> ModelProto:
    """The whole model in memory."""
    model = protos.copy_of(skeleton)
    for tensor in filter(protos.is_detached, protos.all_tensors(model)):
        protos.embed(tensor, protos.array_of(tensor, weights))
    return model


def write_model(skeleton: ModelProto, weights: Weights, path: Path, *, external: bool = False) -> None:
    """Write `path`. The weights go into `<path>.data` if they are large, or if `external` says so."""
    model = protos.copy_of(skeleton)
    detached = [(t, protos.array_of(t, weights)) for t in protos.all_tensors(model) if protos.is_detached(t)]
    if detached and (external or sum(array.nbytes for _, array in detached) > SINGLE_FILE_BYTES):
        data = path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for tensor, array in detached:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                protos.point_at(tensor, location=data.name, offset=file.tell(), length=array.nbytes)
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:
        model = with_weights(skeleton, weights)
    path.write_bytes(model.SerializeToString())
