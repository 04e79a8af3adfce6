"""Quantize models as ModelOpt and NNCF do, for int8.py to build and judge.

    python benchmarks/int8_peers.py MODELS_DIR resnet-50-x16 --tools modelopt nncf

Install requirements-int8-peers.txt and precbisect in an environment of their own. Each model's folder gets
TOOL.onnx, and TOOL.txt with the seconds that it took. ModelOpt runs with its defaults, but for FP32 scales,
which TensorRT 8.6 needs. NNCF gets precbisect's default target as its metric, so both aim at the same thing.
It has no setting for signed activations, so each model that it tries is converted before it is scored. It
ranks its layers on one sample, as precbisect does at these sizes; by default it uses all, and is slower.
"""

import argparse
import copy
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from int8 import Feed, default_target, read_feeds, run_on_cpu


def by_modelopt(path: Path, feeds: list[Feed], out: Path, deadline: float) -> None:
    """It has no search to stop."""
    from modelopt.onnx.quantization import quantize

    class Reader:
        def __init__(self) -> None:
            self.rewind()

        def rewind(self) -> None:
            self._pending = iter(feeds)

        def get_first(self) -> Feed:
            return feeds[0]

        def get_next(self) -> Feed | None:
            return next(self._pending, None)

    quantize(
        str(path),
        calibration_data_reader=Reader(),
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=str(out),
    )
    onnx.save(with_axes_as_attributes(onnx.load(out)), out)


def with_axes_as_attributes(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ModelOpt writes opset 19, where a ReduceMean's axes are an input. TensorRT 8.6 ignores that input."""
    constants = {
        node.output[0]: node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"
    }
    for node in (node for node in proto.graph.node if node.op_type == "ReduceMean" and node.input[1:]):
        axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
        node.attribute.append(onnx.helper.make_attribute("axes", axes.tolist()))
    return proto


def by_nncf(path: Path, feeds: list[Feed], out: Path, deadline: float) -> None:
    import nncf

    references, target = default_target(path, feeds)

    def score(proto: onnx.ModelProto, indices: Iterable[int]) -> float:
        """FP32 scores 1, and a model that uses its whole allowance 0."""
        if time.monotonic() > deadline:
            # NNCF has no time limit. A pass makes it return the model that it has reached.
            return 1
        chosen, signed = list(indices), copy.deepcopy(proto)
        make_signed(signed)
        outputs = run_on_cpu(signed.SerializeToString(), [feeds[at] for at in chosen])
        results = zip(chosen, outputs, strict=True)
        return 1 - min(
            target.judge([target.measure(references[at], got, at) for at, got in results]).ratio, 1e3
        )

    data = nncf.Dataset(range(len(feeds)), feeds.__getitem__)
    ranking = nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=1)
    quantized = nncf.quantize_with_accuracy_control(
        onnx.load(path), data, data, score, max_drop=1.0, advanced_accuracy_restorer_parameters=ranking
    )
    make_signed(quantized)
    onnx.save(quantized, out)


def make_signed(proto: onnx.ModelProto) -> None:
    """NNCF gives UINT8 to values that are never negative. TensorRT needs INT8, here of the same range."""
    # It still says UINT8.
    del proto.graph.value_info[:]
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in (node for node in proto.graph.node if node.op_type == "QuantizeLinear"):
        scale, zero = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:])
        if zero.dtype == np.uint8 or zero.any():
            limits = np.iinfo(zero.dtype)
            steps = np.maximum(limits.max - zero.astype(int), zero.astype(int) - limits.min)
            arrays = np.asarray(scale * steps / 127, np.float32), np.zeros(zero.shape, np.int8)
            for name, array in zip(node.input[1:], arrays, strict=True):
                constants[name].CopyFrom(onnx.numpy_helper.from_array(array, name))


TOOLS = {"modelopt": by_modelopt, "nncf": by_nncf}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--most-seconds", type=float, default=3600, help="stop NNCF's search after this long")
    given = parser.parse_args()
    for folder in (given.models_dir / name for name in given.names):
        feeds = read_feeds(folder / "samples")
        for tool in given.tools:
            start = time.monotonic()
            TOOLS[tool](folder / "model.onnx", feeds, folder / f"{tool}.onnx", start + given.most_seconds)
            seconds = time.monotonic() - start
            effort = (
                f"stopped at {given.most_seconds:.0f} s"
                if seconds > given.most_seconds
                else f"{seconds:.0f} s"
            )
            (folder / f"{tool}.txt").write_text(effort)
            print(f"{folder.name}: {tool}, {effort}", flush=True)


if __name__ == "__main__":
    main()
