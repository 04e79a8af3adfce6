"""`find --precision int8` beside plain FP16 and other tools' INT8, judged on unseen samples by one target.

    python benchmarks/int8.py MODELS_DIR resnet-50-x16 mobilenetv3-x16 [--backend tensorrt]

MODELS_DIR is what export_int8_models.py wrote. With TensorRT it also builds the whole model with TensorRT's
own calibrator, and the files that int8_peers.py has left in the model's folder. Plans and engines go into
that folder too. All engines are then timed in turns. It prints Markdown.
"""

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import precbisect
from precbisect.backends.base import Setup, Variant
from precbisect.backends.tensorrt.backend import TensorRT
from precbisect.graph.choices import reordered_outputs
from precbisect.graph.interface import output_specs
from precbisect.graph.load import load_model
from precbisect.precision.assignment import Assignment
from precbisect.targets import Target, Verdict, parse_target
from precbisect.targets.int8_default import default_for_int8

Feed = dict[str, Any]

# The stem of each tool's engine, and of the ONNX file that it is built from.
SOURCES = {"fp16": "model", "calibrator": "model", "modelopt": "modelopt", "nncf": "nncf"}
TIMING_CACHE, TURNS = "timing.cache", 5


def read_feeds(folder: Path) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def run_on_cpu(model: Path | bytes, feeds: list[Feed]) -> list[Feed]:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def default_target(path: Path, feeds: list[Feed]) -> tuple[list[Feed], Target]:
    """FP32's outputs, and the target that `find --precision int8` would choose for them."""
    model, references = load_model(path), run_on_cpu(path, feeds)
    outputs = output_specs(model)
    specs = default_for_int8(outputs, references[0], reordered_outputs(model))
    return references, parse_target(specs, outputs).knowing(feeds, references)


def search(folder: Path, backend: str, level: int | None) -> Iterator[list[str]]:
    result = precbisect.find_culprit_layers(
        folder / "model.onnx",
        folder / "samples",
        precision="int8",
        backend=backend,
        measure_latency=False,
        build=precbisect.BuildOptions(optimization_level=level, timing_cache=str(folder / TIMING_CACHE)),
        progress=lambda line: print(line, file=sys.stderr),
    )
    print(result, file=sys.stderr)
    result.plan.save(folder / "int8-plan.json")
    if backend != "emulator":
        result.save_engine(folder / "precbisect.engine")
    for point in (*result.curve, *result.engines):
        latency = f"{point.latency_ms:.3f}" if point.latency_ms else "emulated"
        yield [f"{point.int8_share:.0%} in INT8", f"{point.error:.4f} on the samples", latency, ""]
    effort = f"{result.seconds:.0f} s, {result.plan.engine_builds} builds"
    yield [
        f"precbisect, {result.int8_share:.0%} in INT8",
        f"{result.plan.error_after:.4f} on the samples",
        "",
        effort,
    ]


def build_peer(folder: Path, tool: str, level: int | None) -> None:
    """As a user would, but from the search's timing cache, so that a kernel has one time for all tools."""
    from polygraphy.backend import trt

    # TensorRT 8 takes no INT64.
    feeds = [
        {name: each.astype(np.int32) if each.dtype == np.int64 else each for name, each in feed.items()}
        for feed in read_feeds(folder / "samples")
    ]
    config = trt.CreateConfig(
        fp16=True,
        int8=tool != "fp16",
        calibrator=trt.Calibrator(feeds) if tool == "calibrator" else None,
        builder_optimization_level=level,
        load_timing_cache=str(folder / TIMING_CACHE),
    )
    network = trt.network_from_onnx_path(str(folder / f"{SOURCES[tool]}.onnx"))
    engine = trt.engine_bytes_from_network(network, config, save_timing_cache=str(folder / TIMING_CACHE))
    (folder / f"{tool}.engine").write_bytes(bytes(engine))


def build_peers(folder: Path, level: int | None) -> Iterator[list[str]]:
    """Each in a process of its own, since a builder may crash."""
    for tool in (tool for tool in SOURCES if (folder / f"{SOURCES[tool]}.onnx").exists()):
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(build_peer, folder, tool, level).result()
        except Exception as error:
            yield [tool, f"Does not build: {str(error)[:80]}", "", ""]


def described(verdict: Verdict) -> str:
    return (
        f"{verdict.error:.3f}, {'met' if verdict.met else 'missed'} ({verdict.checks[0].partition(': ')[2]})"
    )


def compare(folder: Path) -> Iterator[list[str]]:
    """Every engine in the folder, by INT8's default target."""
    model, feeds = load_model(folder / "model.onnx"), read_feeds(folder / "unseen")
    references, target = default_target(folder / "model.onnx", feeds)
    variant = Variant(Assignment().typing(model), precbisect.BuildOptions(), {})
    turns, verdicts = dict[Path, list[float]](), {}
    with closing(TensorRT("tensorrt", Setup())) as backend:
        for engine in sorted(folder.glob("*.engine")) * TURNS:
            backend.prepare(model, variant, engine)
            turns.setdefault(engine, []).append(backend.latency(feeds[0]) or np.nan)
            if engine not in verdicts:
                found = [
                    target.measure(references[at], backend.run(feed), at) for at, feed in enumerate(feeds)
                ]
                verdicts[engine] = target.judge(found)
    for engine, verdict in verdicts.items():
        effort = record.read_text() if (record := engine.with_suffix(".txt")).exists() else ""
        yield [engine.stem, described(verdict), f"{statistics.median(turns[engine]):.3f}", effort]


def rows(folder: Path, backend: str, level: int | None) -> Iterator[list[str]]:
    yield from search(folder, backend, level)
    if backend == "emulator":
        files = (folder / name for name in ("model.onnx", "int8-plan.json", "unseen"))
        check = precbisect.verify_plan(*files, backend=backend, edges="none")
        yield [
            "precbisect",
            f"{check.error:.3f}, {'met' if check.target_met else 'missed'} ({check.checks[0]})",
            "",
            "",
        ]
    else:
        yield from build_peers(folder, level)
        yield from compare(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--backend", choices=("emulator", "tensorrt"), default="emulator")
    parser.add_argument("--optimization-level", type=int, help="for every tool's build")
    given = parser.parse_args()
    print("| Model | Tool | Error on unseen samples | Latency, ms | Search |\n|---|---|---|---|---|")
    for name in given.names:
        for cells in rows(given.models_dir / name, given.backend, given.optimization_level):
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
