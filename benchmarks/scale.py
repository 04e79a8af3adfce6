"""How time and memory grow with the model and the samples, and what one trial costs.

    python benchmarks/scale.py MODELS_DIR

MODELS_DIR is what export_models.py wrote. The large models are made here, and need 8 GB of disk. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.graph.load import load_model
from precbisect.graph.precision import decide
from precbisect.graph.rewrite import typed_graph
from precbisect.trace.survey import Survey, take_survey

_TOKENS = 32
_NODES_PER_BLOCK = 8
_BUDGET_MIB = 256


def write_stack(folder: Path, blocks: int, width: int, samples: int = 4) -> Path:
    """Residual blocks whose norms all overflow, laid out as export_models.py does."""
    random, nodes, weights, stream = np.random.default_rng(0), [], [], "x"
    (folder / "samples").mkdir(parents=True)
    with (folder / "weights.bin").open("wb") as data:
        for block in range(blocks):
            tensor = onnx.TensorProto(name=f"w{block}", data_type=onnx.TensorProto.FLOAT, dims=[width, width])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": "weights.bin",
                "offset": data.tell(),
                "length": 4 * width**2,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write((random.standard_normal((width, width), np.float32) / np.float32(width**0.5)).data)
            weights.append(tensor)
            steps = [("Pow", stream, "two"), ("ReduceMean", 0), ("Add", 1, "epsilon"), ("Sqrt", 2)]
            steps += [("Div", stream, 3), ("MatMul", 4, tensor.name), ("Tanh", 5), ("Add", stream, 6)]
            for at, (op, *inputs) in enumerate(steps):
                names = [name if isinstance(name, str) else f"{block}.{name}" for name in inputs]
                attributes = {"axes": [-1]} if op == "ReduceMean" else {}
                nodes.append(
                    helper.make_node(op, names, [f"{block}.{at}"], f"/{block}/{op}{at}", **attributes)
                )
            stream = nodes[-1].output[0]
    nodes.append(helper.make_node("Sub", [stream, "x"], ["y"], "change"))
    weights += [numpy_helper.from_array(np.float32(v), name) for name, v in (("two", 2), ("epsilon", 1e-6))]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [_TOKENS, width]) for name in "xy")
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        folder / "model.onnx",
    )
    for number in range(samples):
        values = random.standard_normal((_TOKENS, width), np.float32)
        values[:, 0] = 300
        np.savez(folder / "samples" / f"{number}.npz", x=values)
    return folder


def seconds(work: Callable[[], object], repeats: int = 7) -> float:
    """The quickest of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def first_sample(folder: Path) -> dict[str, np.ndarray]:
    return dict(np.load(min((folder / "samples").glob("*.npz"))))


def stage_times(folder: Path) -> dict[str, float]:
    model, sample = load_model(folder / "model.onnx"), first_sample(folder)
    pins = [node.id for node in model.nodes.values() if node.op_type in ("Pow", "ReduceMean")]
    interpreter = Interpreter(model)
    return {
        "Loading": seconds(lambda: load_model(folder / "model.onnx")),
        "Rewriting": seconds(lambda: typed_graph(model, decide(model, pins))),
        "Tracing": seconds(
            lambda: take_survey(Survey(interpreter), [sample], decide(model, ()), lambda _: None)
        ),
        "One trial": seconds(lambda: interpreter.run(sample, decide(model, pins))),
    }


def trial_cost(folder: Path) -> tuple[float, float]:
    """A whole FP16 run with nothing to resume from, and a run of ONNX Runtime with its defaults."""
    model, sample = load_model(folder / "model.onnx"), first_sample(folder)
    interpreter = Interpreter(model)
    trial = seconds(lambda: interpreter.run(sample, decide(model, ())))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return trial, seconds(lambda: session.run(None, sample))


def peak_memory(folder: Path, samples: Path, out: Path) -> tuple[float, int]:
    """The peak resident megabytes of `precbisect find`, mapped files included, and its exit status."""
    command = [sys.executable, "-m", "precbisect", "find", folder / "model.onnx", "--inputs", samples, "-q"]
    command += ["--backend", "emulator", "--memory-mib", str(_BUDGET_MIB), "--out", out]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    return usage.ru_maxrss * 1024 / 1e6, os.waitstatus_to_exitcode(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    models = parser.parse_args().models_dir
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # Memory comes first: a child's peak counts what its parent held when it started.
        print("| Model | Size, MB | Samples | Peak, MB | Allowed, MB | Exit |\n|---|---|---|---|---|---|")
        vit, many = models / "vit-base-14", work / "many"
        many.mkdir()
        for number in range(40):
            np.savez(
                many / f"{number}.npz", **{k: np.roll(v, number, -1) for k, v in first_sample(vit).items()}
            )
        large = write_stack(work / "large", 36, 4096)
        for number, (folder, samples) in enumerate(
            [(vit, vit / "samples"), (vit, many), (large, large / "samples")]
        ):
            size = sum(file.stat().st_size for file in folder.iterdir() if file.is_file()) / 1e6
            peak, status = peak_memory(folder, samples, work / f"out{number}")
            allowed = 4 * size + 500 + _BUDGET_MIB * 2**20 / 1e6
            count = len(list(samples.iterdir()))
            print(
                f"| {folder.name} | {size:,.0f} | {count} | {peak:,.0f} | {allowed:,.0f} | {status} |",
                flush=True,
            )

        print("\n| Stage | 1,000 nodes, s | 10,000 nodes, s | Growth |\n|---|---|---|---|")
        small, big = (
            stage_times(write_stack(work / str(n), n // _NODES_PER_BLOCK, 64)) for n in (1000, 10000)
        )
        for stage in small:
            print(f"| {stage} | {small[stage]:.3f} | {big[stage]:.3f} | {big[stage] / small[stage]:.1f}x |")

    print("\n| Model | One trial on one sample, ms | FP32 inference, ms | Ratio |\n|---|---|---|---|")
    for model in ("t5-small", "distilgpt2", "pythia-14m", "vit-base-14", "resnet-50"):
        trial, plain = trial_cost(models / model)
        print(f"| {model} | {trial * 1e3:.1f} | {plain * 1e3:.1f} | {trial / plain:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
