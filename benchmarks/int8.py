"""`find --precision int8` beside plain FP16 and other tools' INT8, judged on unseen samples by one target.

    python benchmarks/int8.py MODELS_DIR resnet-50-x16 mobilenetv3-x16 [--backend tensorrt]

With TensorRT it also builds the whole model with TensorRT's own calibrator, and the files that int8_peers.py
has left in the model's folder. All engines are then timed in turns. It prints Markdown.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import precbisect
from precbisect.backends.base import Setup, Variant
from precbisect.backends.tensorrt.backend import TensorRT
from precbisect.graph.load import load_model
from precbisect.precision.assignment import Assignment

PEERS = {"ModelOpt": "modelopt", "NNCF": "nncf"}
TURNS = 5


def build_by_polygraphy(path: Path, plan: precbisect.Plan, out: Path, int8: bool, feeds: Any = None) -> None:
    """As a user would, with the plan's profile. With `feeds`, TensorRT calibrates on them."""
    from polygraphy.backend import trt

    profile = trt.Profile()
    for name, limits in plan.shapes.items():
        profile.add(name, limits.min, limits.opt, limits.max)
    config = trt.CreateConfig(
        fp16=True, int8=int8, profiles=[profile], calibrator=feeds and trt.Calibrator(feeds)
    )
    out.write_bytes(bytes(trt.engine_bytes_from_network(trt.NetworkFromOnnxPath(str(path)), config)))


def peer_engines(folder: Path, plan: precbisect.Plan, feeds: list[Any], scratch: Path) -> dict[str, Path]:
    """Those that build."""
    # A calibrator takes only the profile's optimum, and TensorRT 8 no INT64.
    usual = [
        {name: each.astype(np.int32) if each.dtype == np.int64 else each for name, each in feed.items()}
        for feed in feeds
        if all(feed[name].shape == limits.opt for name, limits in plan.shapes.items())
    ]
    model = folder / "model.onnx"
    recipes: dict[str, tuple[Path, bool, Any]] = {
        "Plain FP16": (model, False, None),
        "TensorRT's calibrator": (model, True, usual),
    }
    recipes |= {
        tool: (path, True, None) for tool, stem in PEERS.items() if (path := folder / f"{stem}.onnx").exists()
    }
    engines = {}
    for number, (tool, (path, int8, data)) in enumerate(recipes.items()):
        try:
            build_by_polygraphy(path, plan, engine := scratch / f"{number}.engine", int8, data)
            engines[tool] = engine
        except Exception as error:
            print(f"| {folder.name} | {tool} | Does not build: {str(error)[:80]} |")
    return engines


def latencies(folder: Path, plan: precbisect.Plan, engines: dict[str, Path], feed: Any) -> dict[str, float]:
    model, turns = load_model(folder / "model.onnx"), dict[str, list[float]]()
    variant = Variant(Assignment().typing(model), plan.build, plan.shapes)
    with closing(TensorRT("tensorrt", Setup())) as backend:
        for tool in [*engines] * TURNS:
            backend.prepare(model, variant, engines[tool])
            turns.setdefault(tool, []).append(backend.latency(feed) or np.nan)
    return {tool: statistics.median(each) for tool, each in turns.items()}


def rows(folder: Path, backend: str, scratch: Path) -> Iterator[list[str]]:
    def judged(**options: Any) -> str:
        check = precbisect.verify_plan(
            folder / "model.onnx", result.plan, folder / "unseen", edges="none", **options
        )
        outcome = "met" if check.target_met else "missed"
        return f"{check.error:.3f}, {outcome} ({check.checks[0].partition(': ')[2]})"

    result = precbisect.find_culprit_layers(
        folder / "model.onnx",
        folder / "samples",
        precision="int8",
        backend=backend,
        measure_latency=False,
        progress=lambda line: print(line, file=sys.stderr),
    )
    print(result, file=sys.stderr)
    result.plan.save(folder / "int8-plan.json")
    whole = result.curve[0] if result.curve else None
    effort = f"{result.seconds:.0f} s, {result.plan.engine_builds} builds"
    about = f"{result.int8_share:.0%} in INT8" + (f"; all INT8 errs by {whole.error:.3f}" if whole else "")
    yield ["precbisect, emulated", judged(backend="emulator"), "", effort, about]
    if backend == "emulator":
        return
    feeds = [dict(np.load(path)) for path in sorted((folder / "samples").glob("*.npz"))]
    result.save_engine(scratch / "ours.engine")
    engines = {"precbisect": scratch / "ours.engine", **peer_engines(folder, result.plan, feeds, scratch)}
    feed = next(f for f in feeds if all(f[name].shape == r.opt for name, r in result.plan.shapes.items()))
    for tool, latency in latencies(folder, result.plan, engines, feed).items():
        record = folder / f"{PEERS.get(tool)}.json"
        seconds = f"{json.loads(record.read_text())['seconds']:.0f} s" if record.exists() else ""
        yield [tool, judged(engine=engines[tool]), f"{latency:.3f}", seconds, ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--backend", choices=("emulator", "tensorrt"), default="emulator")
    given = parser.parse_args()
    print("| Model | Tool | Error on unseen samples | Latency, ms | Search | |\n|---|---|---|---|---|---|")
    for name in given.names:
        with tempfile.TemporaryDirectory() as scratch:
            for cells in rows(given.models_dir / name, given.backend, Path(scratch)):
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
