"""The part of compare.py that needs real TensorRT: time to an answer, and the engines, beside Polygraphy."""

import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from polygraphy_peer import bisect

import precbisect
from precbisect.backends.base import Setup, Variant
from precbisect.backends.reference import run_reference
from precbisect.backends.tensorrt.backend import TensorRT
from precbisect.graph.load import load_model
from precbisect.graph.precision import decide
from precbisect.targets import relative_l2


class Meter:
    """Measures any tool's engine, the way that precbisect measures its own."""

    def __init__(self, folder: Path) -> None:
        self._model = load_model(folder / "model.onnx")
        self._feeds = [
            [dict(np.load(file)) for file in sorted((folder / part).glob("*.npz"))]
            for part in ("samples", "unseen")
        ]
        self._references = [run_reference(self._model, feeds, Setup()) for feeds in self._feeds]

    def measure(self, engine: bytes) -> tuple[float, float, float | None]:
        """The error, the error on unseen samples, and the latency."""
        variant = Variant(decide(self._model, ()), precbisect.BuildOptions(), {})
        with closing(TensorRT("tensorrt", Setup())) as backend:
            backend.prepare(self._model, variant, engine)
            errors = []
            for feeds, references in zip(self._feeds, self._references, strict=True):
                pairs = zip(references, map(backend.run, feeds), strict=True)
                errors.append(np.max([relative_l2(want[n], got[n]) for want, got in pairs for n in want]))
            return errors[0], errors[1], backend.latency(self._feeds[0][0])


def compare_on_gpu(
    folders: list[Path], max_seconds: float | None, peer_seconds: float, out: Path | None
) -> None:
    print("| Model | Engine | FP32 nodes | Builds | Seconds | Error | Unseen | Latency, ms |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for folder in folders:
        with tempfile.TemporaryDirectory() as work:
            _compare(folder, Path(work), precbisect.Limits(max_seconds=max_seconds), peer_seconds, out)


def _label(name: str, result: precbisect.Result) -> str:
    return name if result.plan.stop_reason == "target met" else f"{name} ({result.plan.stop_reason})"


def _compare(
    folder: Path, work: Path, limits: precbisect.Limits, peer_seconds: float, out: Path | None
) -> None:
    path, samples = folder / "model.onnx", folder / "samples"

    def row(label: str, counts: tuple[object, object, object], *figures: float | None) -> None:
        styles = zip(figures, (".1e", ".1e", ".3f"), strict=True)
        shown = ["-" if value is None else format(value, style) for value, style in styles]
        print("|", " | ".join([folder.name, label, *map(str, counts), *shown]), "|", flush=True)

    def find(measure_latency: bool) -> tuple[precbisect.Result, bytes, float]:
        start, progress = time.perf_counter(), partial(print, file=sys.stderr)
        result = precbisect.find_culprit_layers(
            path,
            samples,
            backend="tensorrt",
            measure_latency=measure_latency,
            limits=limits,
            work_dir=work,
            progress=progress,
        )
        result.save_engine(work / "model.engine")
        seconds = time.perf_counter() - start
        print(result, file=sys.stderr)
        if out:
            name = folder.name if measure_latency else f"{folder.name}-no-latency"
            result.plan.save(out / f"{name}.json")
            result.save_report(out / f"{name}.html")
        return result, (work / "model.engine").read_bytes(), seconds

    quick, engine, seconds = find(measure_latency=False)
    meter = Meter(folder)
    figures = meter.measure(engine)
    counts = quick.fp32_arithmetic_nodes, quick.plan.engine_builds, f"{seconds:.0f}"
    row(_label("precbisect, `--no-latency`", quick), counts, *figures)
    if not quick.culprits:
        return

    # This run takes over the first one's engine, so its own time says nothing.
    full, delivered, _ = find(measure_latency=True)
    unseen = (figures if delivered == engine else meter.measure(delivered))[1]
    mixed, builds = full.figures["mixed"], quick.plan.engine_builds + full.plan.engine_builds
    counts = full.fp32_arithmetic_nodes, builds, "-"
    row(_label("precbisect", full), counts, mixed.error, unseen, mixed.latency_ms)
    for name, label in (("fp16", "plain FP16"), ("fp32", "FP32")):
        # A limit may have left only the emulator's figure.
        if (plain := full.figures.get(name)) and not plain.emulated:
            row(label, ("-", "-", "-"), plain.error, None, plain.latency_ms)

    theirs, builds, seconds = bisect(path, samples, peer_seconds)
    label = "Polygraphy" if seconds < peer_seconds else "Polygraphy, stopped unfinished"
    row(label, ("-", builds, f"{seconds:.0f}"), *(meter.measure(theirs) if theirs else (None,) * 3))
