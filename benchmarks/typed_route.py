"""Whether each model's mixed ONNX builds in TensorRT-RTX, and how it does on a GPU.

    python benchmarks/typed_route.py MODELS/*                       # needs tensorrt-rtx, and no GPU
    python benchmarks/typed_route.py MODELS/* --run onnxruntime     # on the CUDA provider
    python benchmarks/typed_route.py MODELS/* --run tensorrt        # TensorRT 8.5 or later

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
import onnxruntime

import precbisect
from precbisect.common.signature import Tensors
from precbisect.common.spelling import number
from precbisect.errors import BuildError
from precbisect.graph.interface import output_specs
from precbisect.graph.load import load_model
from precbisect.targets import Verdict, parse_target


def plan_of(folder: Path) -> precbisect.Plan:
    if (folder / "plan.json").exists():
        return precbisect.Plan.load(folder / "plan.json")
    return precbisect.find_culprit_layers(folder / "model.onnx", folder / "samples", backend="emulator").plan


@functools.cache
def builder_of(trt: Any) -> tuple[Any, Any]:
    """A builder takes long to start, so one serves all models."""
    logger = trt.Logger(trt.Logger.ERROR)
    return trt.Builder(logger), logger


def build(trt: Any, path: Path, plan: precbisect.Plan) -> bytes | None:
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
    """Before TensorRT 10, constraints hold every layer to the file's types."""
    model, engine = folder / "model.onnx", mixed.with_suffix(".engine")
    try:
        precbisect.build_engine(model, plan, engine, build=precbisect.BuildOptions(strongly_typed=True))
    except BuildError as error:
        return False, f"DOES NOT BUILD: {error}"
    parts = {p: precbisect.verify_plan(model, plan, folder / p, engine=engine) for p in ("samples", "unseen")}
    words = (f"{number(v.error)} on {part}{'' if v.target_met else ', A MISS'}" for part, v in parts.items())
    return all(v.target_met for v in parts.values()), "; ".join(words)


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
