"""precbisect beside its peers, on the same models, samples and target.

    python benchmarks/compare.py MODELS_DIR --autocast-python PYTHON

MODELS_DIR is what export_models.py wrote. It compares plans and search cost on the emulator with those of
onnxconverter-common and AutoCast, and prints Markdown.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import onnx
from halving_peer import halving_search

import precbisect
from precbisect.graph.load import load_model
from precbisect.plan.schema import Culprit
from precbisect.precision.typing_rules import decide

MODELS = ("t5-small", "flan-t5-small", "distilgpt2", "vit-base-14", "pythia-14m", "resnet-50")
HEAVY = ("MatMul", "Gemm", "Conv")


@dataclass(frozen=True)
class Row:
    model: str
    tool: str
    nodes: int
    heavy: int
    error: float
    unseen_error: float
    trials: int | None
    seconds: float | None


def emulated_rows(folder: Path, autocast_python: str | None) -> list[Row]:
    path, samples = folder / "model.onnx", folder / "samples"
    start = time.perf_counter()
    result = precbisect.find_culprit_layers(path, samples, backend="emulator")
    plan, seconds = result.plan, time.perf_counter() - start
    unseen = precbisect.verify_plan(path, plan, folder / "unseen", backend="emulator").error
    heavy = sum(culprit.op_type in HEAVY and culprit.cure == "pin" for culprit in plan.fp32_nodes)
    rows = [
        Row(
            folder.name,
            "precbisect",
            result.fp32_arithmetic_nodes,
            heavy,
            result.figures["mixed"].error,
            unseen,
            plan.trials,
            seconds,
        )
    ]
    answers: dict[str, tuple[frozenset[str], int | None, float | None]] = {
        "precbisect, pin form": (frozenset(culprit.name for culprit in plan.fp32_nodes), None, None),
        "onnxconverter-common": halving_search(path, samples),
    }
    if autocast_python:
        answers["AutoCast"] = _autocast(autocast_python, path, samples)

    model = load_model(path)
    for tool, (pins, trials, seconds) in answers.items():
        pins &= model.nodes.keys()
        low = decide(model, pins).low_nodes
        high = [node for node in model.nodes.values() if model.is_arithmetic(node) and node.id not in low]
        theirs = plan.model_copy(
            update={"fp32_nodes": tuple(Culprit(name=name) for name in pins), "rewrites": ()}
        )
        errors = [
            precbisect.verify_plan(path, theirs, folder / part, backend="emulator").error
            for part in ("samples", "unseen")
        ]
        heavy = sum(node.op_type in HEAVY for node in high)
        rows.append(Row(folder.name, tool, len(high), heavy, errors[0], errors[1], trials, seconds))
    return rows


def _autocast(python: str, model: Path, samples: Path) -> tuple[frozenset[str], None, float]:
    """The nodes whose results are FP32 in the model that AutoCast writes."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "mixed.onnx")
        command = [python, Path(__file__).with_name("autocast_peer.py"), model, samples, out]
        answer = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        graph = onnx.shape_inference.infer_shapes(onnx.load(out)).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    kept = (node.name for node in graph.node if types.get(node.output[0]) == onnx.TensorProto.FLOAT)
    return frozenset(kept), None, answer["seconds"]


def compare_emulated(folders: list[Path], autocast_python: str | None) -> None:
    print("| Model | Tool | FP32 nodes (MatMul, Gemm, Conv) | Error | Unseen | Trials | Seconds |")
    print("|---|---|---|---|---|---|---|")
    rows: list[Row] = []
    for folder in folders:
        for row in emulated_rows(folder, autocast_python):
            rows.append(row)
            print(
                f"| {row.model} | {row.tool} | {row.nodes} ({row.heavy}) | {row.error:.1e} | "
                f"{row.unseen_error:.1e} | {row.trials or '-'} | "
                f"{f'{row.seconds:.1f}' if row.seconds else '-'} |",
                flush=True,
            )
    ours, halving = (
        [row for row in rows if row.tool == tool] for tool in ("precbisect", "onnxconverter-common")
    )
    if pairs := [(a, b) for a, b in zip(ours, halving, strict=True) if b.nodes]:
        trials = statistics.geometric_mean(a.trials / b.trials for a, b in pairs)
        seconds = statistics.geometric_mean(a.seconds / b.seconds for a, b in pairs)
        print(
            f"\nAgainst onnxconverter-common, over the {len(pairs)} models that need pins (geometric mean): "
            f"{trials:.3f}x the trials, {seconds:.2f}x the time."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--autocast-python", help="the Python of AutoCast's own environment")
    arguments = parser.parse_args()
    compare_emulated([arguments.models_dir / name for name in arguments.names], arguments.autocast_python)


if __name__ == "__main__":
    main()
