"""Whether each model's mixed ONNX builds in TensorRT-RTX, and how it does on a GPU.

    python benchmarks/typed_route.py MODELS/*                       # needs tensorrt-rtx, and no GPU
    python benchmarks/typed_route.py MODELS/* --run onnxruntime     # on the CUDA provider
    python benchmarks/typed_route.py MODELS/* --run tensorrt        # TensorRT 8.6 to 10.x

Each folder has model.onnx with samples and unseen samples, as export_models.py writes them. The plan
is the folder's plan.json, or else one that the emulator finds. The status is 1 if a mixed file does not
build though its FP32 source does, or misses the target on the GPU.
"""

import argparse
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import precbisect
from precbisect.backends.tensorrt.constraints import constrain_layers, obey_constraints
from precbisect.graph.interface import output_specs
from precbisect.graph.load import load_model
from precbisect.signature import Tensors
from precbisect.spelling import number
from precbisect.targets import Verdict, parse_target


def plan_of(folder: Path) -> precbisect.Plan:
    if (folder / "plan.json").exists():
        return precbisect.Plan.load(folder / "plan.json")
    return precbisect.find_culprit_layers(folder / "model.onnx", folder / "samples", backend="emulator").plan


def hold_to_types(trt: Any, network: Any, config: Any, path: Path) -> None:
    """A weakly typed builder takes a file's types for hints. These constraints make them binding."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    # A Cast has its own type, and a constraint on it would describe its input.
    nodes = [node for node in graph.node if node.op_type not in ("Cast", "Constant")]
    fp32, fp16 = (
        [node.name for node in nodes if types.get(node.output[0]) == dtype]
        for dtype in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    )
    constrain_layers(trt, network, {value: n.name for n in graph.node for value in n.output}, fp32, fp16)
    obey_constraints(trt, config)


@functools.cache
def builder_of(trt: Any) -> tuple[Any, Any]:
    """A builder takes long to start, so one serves all models."""
    logger = trt.Logger(trt.Logger.ERROR)
    return trt.Builder(logger), logger


def build(trt: Any, path: Path, plan: precbisect.Plan, *, held: bool = False) -> bytes | None:
    """As a user would, with nothing but the file and the plan's shapes."""
    builder, logger = builder_of(trt)
    explicit = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    network = builder.create_network(0 if explicit is None else 1 << int(explicit))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        return None
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)
    if dynamic := [t.name for t in map(network.get_input, range(network.num_inputs)) if -1 in tuple(t.shape)]:
        for name in dynamic:
            profile.set_shape(name, plan.shapes[name].min, plan.shapes[name].opt, plan.shapes[name].max)
        config.add_optimization_profile(profile)
    if held:
        hold_to_types(trt, network, config, path)
    engine = builder.build_serialized_network(network, config)
    return None if engine is None else bytes(engine)


def _unbuilt(trt: Any, folder: Path, plan: precbisect.Plan) -> tuple[bool, str]:
    if build(trt, folder / "model.onnx", plan):
        return False, "DOES NOT BUILD, though its FP32 source does"
    return True, "does not build, nor does its FP32 source"


def in_rtx(folder: Path, plan: precbisect.Plan, mixed: Path) -> tuple[bool, str]:
    import tensorrt_rtx

    return (True, "builds") if build(tensorrt_rtx, mixed, plan) else _unbuilt(tensorrt_rtx, folder, plan)


def in_tensorrt(folder: Path, plan: precbisect.Plan, mixed: Path) -> tuple[bool, str]:
    import tensorrt
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    if not (serialized := build(tensorrt, mixed, plan, held=True)):
        return _unbuilt(tensorrt, folder, plan)
    with TrtRunner(engine_from_bytes(serialized)) as runner:
        types = runner.get_input_metadata(use_numpy_dtypes=True)
        return judge(
            folder, plan, lambda feed: runner.infer({n: feed[n].astype(types[n].dtype) for n in types})
        )


def in_onnxruntime(folder: Path, plan: precbisect.Plan, mixed: Path) -> tuple[bool, str]:
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(mixed, providers=[("CUDAExecutionProvider", {"use_tf32": 0})])
    if "CUDAExecutionProvider" not in session.get_providers():
        return False, "THE CUDA PROVIDER DID NOT START"
    return judge(folder, plan, functools.partial(outputs_of, session))


def outputs_of(session: Any, feed: Tensors) -> Tensors:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def judge(folder: Path, plan: precbisect.Plan, run: Callable[[Tensors], Tensors]) -> tuple[bool, str]:
    """By the plan's target, against the source in FP32 on the CPU."""
    source = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    target = parse_target(plan.target, output_specs(load_model(folder / "model.onnx")))

    def verdict(part: str) -> Verdict:
        feeds = (dict(np.load(file)) for file in sorted((folder / part).glob("*.npz")))
        return target.judge([target.measure(outputs_of(source, x), run(x), at) for at, x in enumerate(feeds)])

    verdicts = {part: verdict(part) for part in ("samples", "unseen")}
    words = (
        f"{number(v.error)} on {part}{'' if v.met else f', A MISS ({v.tightest})'}"
        for part, v in verdicts.items()
    )
    return all(v.met for v in verdicts.values()), "; ".join(words)


RUNNERS = {None: in_rtx, "tensorrt": in_tensorrt, "onnxruntime": in_onnxruntime}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--run", choices=["onnxruntime", "tensorrt"], help="run the mixed files on this GPU")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Model | Pins | Emulated error | {arguments.run or 'TensorRT-RTX'} |\n|---|---|---|---|")
    status = 0
    for folder in arguments.folders:
        plan = plan_of(folder)
        with tempfile.TemporaryDirectory() as out:
            [mixed, *_] = precbisect.export_plan(folder / "model.onnx", plan, out, formats="onnx").files
            is_good, outcome = RUNNERS[arguments.run](folder, plan, mixed)
        emulated = "" if plan.error_after is None else number(plan.error_after)
        print(f"| {folder.name} | {len(plan.fp32_nodes)} | {emulated} | {outcome} |", flush=True)
        status |= not is_good
    return status


if __name__ == "__main__":
    sys.exit(main())
