"""The default `find` on real TensorRT: time to a proved engine, and that engine beside plain FP16.

    python benchmarks/on_gpu.py MODELS_DIR t5-small-32x128 vit-base-14-x4 --one-build --polygraphy

MODELS_DIR is what export_models.py wrote. Each search, and each plain build, is a new process, and its time
counts from that process's start. It prints Markdown. Installed packages need their bytecode, as pip leaves
them, or each process spends seconds on compiling them.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cold_start import run_cold

import precbisect

COLUMNS = (
    "Model | Rewrites | FP32 nodes | FP16 error | Error | Unseen | Latency, ms | Plain FP16, ms | Ratio | "
    "Builds to a proof | Seconds to a proof | Seconds in all | One build, s | Polygraphy, s"
)


def search(
    folder: Path, out: Path, start: float, limits: precbisect.Limits, latency: bool, typed: bool
) -> None:
    """The default search. Its figures go to `out`, with the plan and the report."""
    proved: list[tuple[int, float]] = []

    def on_draft(draft: precbisect.Result) -> None:
        if draft.environment.route != "emulated":
            proved.append((draft.plan.engine_builds, time.time() - start))
            draft.plan.save(out / "plan.json")

    result = precbisect.find_culprit_layers(
        folder / "model.onnx",
        folder / "samples",
        backend="tensorrt",
        measure_latency=latency,
        progress=lambda line: print(f"[{time.time() - start:5.1f} s] {line}", file=sys.stderr),
        on_draft=on_draft,
        limits=limits,
        build=precbisect.BuildOptions(strongly_typed=typed),
    )
    seconds = time.time() - start
    if not latency:
        on_draft(result)
    print(result, file=sys.stderr)
    result.plan.save(out / "plan.json")
    result.save_report(out / "report.html")
    if not proved:
        sys.exit(1)
    with tempfile.TemporaryDirectory() as scratch:
        result.save_engine(engine := Path(scratch, "model.engine"))
        unseen = precbisect.verify_plan(folder / "model.onnx", result.plan, folder / "unseen", engine=engine)
    mixed, plain = result.figures["mixed"], result.figures["fp16"]
    cells = [
        ", ".join(rewrite.kind for rewrite in result.plan.rewrites) or "none",
        f"{result.fp32_arithmetic_nodes} of {result.arithmetic_nodes}",
        f"{plain.error:.1e}" + " (emulated)" * plain.emulated,
        f"{mixed.error:.1e}" + " (missed)" * (not result.target_met),
        f"{unseen.error:.1e}" + " (missed)" * (not unseen.target_met),
        *(f"{latency or np.nan:.3f}" for latency in (mixed.latency_ms, plain.latency_ms)),
        f"{(mixed.latency_ms or np.nan) / (plain.latency_ms or np.nan):.2f}x",
        str(proved[0][0]),
        f"{proved[0][1]:.1f}",
        f"{seconds:.1f}",
    ]
    (out / "cells.json").write_text(json.dumps(cells))


# What a user would do by hand: build plain FP16 and run it once.
ONE_BUILD = """
import sys, numpy
from polygraphy.backend.trt import CreateConfig, TrtRunner, engine_from_network, network_from_onnx_path
with TrtRunner(engine_from_network(network_from_onnx_path(sys.argv[1]), CreateConfig(fp16=True))) as runner:
    feed, types = numpy.load(sys.argv[2]), runner.get_input_metadata(use_numpy_dtypes=True)
    runner.infer({name: feed[name].astype(spec.dtype) for name, spec in types.items()})
"""


def one_build(folder: Path) -> str:
    start = time.time()
    command = [
        sys.executable,
        "-c",
        ONE_BUILD,
        folder / "model.onnx",
        min((folder / "samples").glob("*.npz")),
    ]
    run_cold(command, check=True, stdout=sys.stderr)
    return f"{time.time() - start:.1f}"


def polygraphy(folder: Path, most_seconds: float) -> str:
    from polygraphy_peer import bisect

    engine, builds, seconds = bisect(folder / "model.onnx", folder / "samples", most_seconds)
    caveats = ", unfinished" * (seconds >= most_seconds) + ", no engine" * (engine is None)
    return f"{seconds:.0f} (builds: {builds}{caveats})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("precbisect-out"), help="gets the plans and reports")
    parser.add_argument("--one-build", action="store_true", help="also time a process that builds plain FP16")
    parser.add_argument("--polygraphy", action="store_true", help="also time Polygraphy's bisection")
    parser.add_argument("--peer-seconds", type=float, default=3600, help="stop Polygraphy after this long")
    parser.add_argument("--max-seconds", type=float, help="end each search after this long")
    parser.add_argument(
        "--max-builds", type=int, default=precbisect.Limits.max_builds, help="or this many builds"
    )
    parser.add_argument("--no-latency", action="store_true", help="build no engines to compare with")
    parser.add_argument("--strongly-typed", action="store_true", help="build from the mixed ONNX")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.started:
        limits = precbisect.Limits(max_seconds=given.max_seconds, max_builds=given.max_builds)
        search(
            given.models_dir / given.names[0],
            given.out,
            given.started,
            limits,
            not given.no_latency,
            given.strongly_typed,
        )
        return
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}", flush=True)
    for name in given.names:
        folder, out = given.models_dir / name, given.out / name
        command = [
            sys.executable,
            __file__,
            given.models_dir,
            name,
            "--out",
            out,
            "--started",
            str(time.time()),
        ]
        command += ["--max-seconds", str(given.max_seconds)] * bool(given.max_seconds) + [
            "--no-latency"
        ] * given.no_latency
        command += ["--max-builds", str(given.max_builds)] + ["--strongly-typed"] * given.strongly_typed
        if run_cold(command).returncode:
            print(f"| {name} | no proved engine |", flush=True)
            continue
        cells = [name, *json.loads((out / "cells.json").read_text())]
        cells.append(one_build(folder) if given.one_build else "-")
        # A run that is stopped during the long bisection still leaves its figures in the log.
        print(*cells, sep=" | ", file=sys.stderr)
        cells.append(polygraphy(folder, given.peer_seconds) if given.polygraphy else "-")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
