"""How time and memory grow with the model and the samples, and what one trial costs.

    python benchmarks/scale.py MODELS_DIR [ROW ...]

MODELS_DIR is what export_models.py wrote. The synthetic models are made here, and need 8 GB of disk.
A row is `stages`, `trials`, or a search: of `large-activations`, `large-weights` or any model in MODELS_DIR,
with `*10` after the name for ten times the samples. Linux only.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import precbisect
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.graph.load import load_model
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide

_TOKENS = 32
_NODES_PER_BLOCK = 8
_ALLOWED_MIB = precbisect.Limits.memory_mib + 512
_DEFAULT_ROWS = ("flan-t5-small-32x128", "large-activations", "large-activations*10")
_INFERENCE = """
import pathlib, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for file in sorted(pathlib.Path(sys.argv[2]).glob("*.npz")):
    session.run(None, dict(numpy.load(file)))
"""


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
    save_graph(helper.make_graph(nodes, "stack", [x], [y], weights), folder)
    for number in range(samples):
        values = random.standard_normal((_TOKENS, width), np.float32)
        values[:, 0] = 300
        np.savez(folder / "samples" / f"{number}.npz", x=values)
    return folder


def write_frames(folder: Path) -> Path:
    """Three pointwise convolutions on two full-HD frames, so that each tensor takes 265 MB."""
    random, nodes, weights, value = np.random.default_rng(0), [], [], "x"
    (folder / "samples").mkdir(parents=True)
    for layer, channels in enumerate((3, 32, 32)):
        kernel = random.standard_normal((32, channels, 1, 1), np.float32) / 4
        weights.append(numpy_helper.from_array(kernel, f"w{layer}"))
        nodes.append(helper.make_node("Conv", [value, f"w{layer}"], [f"sum{layer}"]))
        nodes.append(helper.make_node("Relu", [f"sum{layer}"], [value := f"relu{layer}"]))
    weights.append(numpy_helper.from_array(np.float32(2), "two"))
    nodes.append(helper.make_node("Mul", [value, "two"], ["y"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, 1080, 1920])
        for name, channels in (("x", 3), ("y", 32))
    )
    save_graph(helper.make_graph(nodes, "frames", [x], [y], weights), folder)
    for number in range(2):
        np.savez(
            folder / "samples" / f"{number}.npz", x=random.standard_normal((1, 3, 1080, 1920), np.float32)
        )
    return folder


def save_graph(graph: onnx.GraphProto, folder: Path) -> None:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")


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
            lambda: collect_stats(TensorStats(interpreter), [sample], decide(model, ()), lambda _: None)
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


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    # Resident, mapped files included.
    peak_mib: float


def usage_of(*arguments: str | Path) -> Usage:
    """Of a new Python process. Its peak counts what this one holds when it starts."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def multiplied(samples: Path, times: int, folder: Path) -> Path:
    """Each sample, rotated along its last axis by as many different steps."""
    folder.mkdir()
    for file in samples.glob("*.npz"):
        with np.load(file) as sample:
            for step in range(times):
                np.savez(
                    folder / f"{file.stem}-{step}.npz", **{k: np.roll(v, step, -1) for k, v in sample.items()}
                )
    return folder


def search_row(row: str, models: Path, work: Path, count: int, precision: str) -> str:
    name, _, times = row.partition("*")
    makers = {"large-activations": write_frames, "large-weights": lambda at: write_stack(at, 36, 4096)}
    folder = makers[name](work / name) if name in makers else models / name
    model, samples = folder / "model.onnx", multiplied(folder / "samples", int(times or 1), work / "samples")
    flags = ["--inputs", samples, "--backend", "emulator", "--precision", precision, "-q", "--out"]
    # In turns, and the quickest of each. The first also brings the files into the system's cache.
    turns = [
        (
            usage_of("-c", _INFERENCE, model, samples),
            usage_of("-m", "precbisect", "find", model, *flags, work / f"out{turn}"),
        )
        for turn in range(count)
    ]
    plain, find = map(min, zip(*turns, strict=True))
    sizes = [file.stat().st_size / 2**20 for file in samples.iterdir()]
    return (
        f"| {name} | {len(sizes)} | {plain.seconds:.1f} | {find.seconds:.1f} "
        f"| {find.seconds / plain.seconds:.1f}x | {find.cpu_seconds / plain.cpu_seconds:.1f}x "
        f"| {plain.peak_mib:,.0f} | {find.peak_mib:,.0f} "
        f"| {find.peak_mib - plain.peak_mib - sum(sizes):,.0f} |"
    )


def print_stages(work: Path) -> None:
    print("\n| Stage | 1,000 nodes, s | 10,000 nodes, s | Growth |\n|---|---|---|---|")
    small, big = (stage_times(write_stack(work / str(n), n // _NODES_PER_BLOCK, 64)) for n in (1000, 10000))
    for stage in small:
        print(f"| {stage} | {small[stage]:.3f} | {big[stage]:.3f} | {big[stage] / small[stage]:.1f}x |")


def print_trials(models: Path) -> None:
    print("\n| Model | One trial on one sample, ms | FP32 inference, ms | Ratio |\n|---|---|---|---|")
    for model in ("t5-small", "distilgpt2", "pythia-14m", "vit-base-14", "resnet-50"):
        trial, plain = trial_cost(models / model)
        print(f"| {model} | {trial * 1e3:.1f} | {plain * 1e3:.1f} | {trial / plain:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("rows", nargs="*", default=_DEFAULT_ROWS, help=f"default: {' '.join(_DEFAULT_ROWS)}")
    parser.add_argument("--turns", type=int, default=3, help="how often a search and its baseline are run")
    parser.add_argument("--precision", choices=("fp16", "int8"), default="fp16", help="of the searches")
    arguments = parser.parse_args()
    # pip has done this for the baseline's packages, but not for an editable install.
    compileall.compile_dir(Path(precbisect.__file__).parent, quiet=1)
    # Searches come first, while this process is small.
    if searches := [row for row in arguments.rows if row not in ("stages", "trials")]:
        print(
            "| Model | Samples | ONNX Runtime, s | Emulated `find`, s | Ratio | In CPU time "
            "| ONNX Runtime, MiB | `find`, MiB "
            f"| Beyond it and the samples, at most {_ALLOWED_MIB:,} MiB |\n{'|---' * 9}|"
        )
    for row in searches:
        with tempfile.TemporaryDirectory() as work:
            print(
                search_row(row, arguments.models_dir, Path(work), arguments.turns, arguments.precision),
                flush=True,
            )
    if "stages" in arguments.rows:
        with tempfile.TemporaryDirectory() as work:
            print_stages(Path(work))
    if "trials" in arguments.rows:
        print_trials(arguments.models_dir)


if __name__ == "__main__":
    main()
