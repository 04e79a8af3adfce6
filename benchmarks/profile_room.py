"""What the room in the default profile costs at the samples' own shape, on real TensorRT.

    python benchmarks/profile_room.py MODELS_DIR/minilm [--builds 2] [--also 5x512 20x41]

The default plan is built with its own profile and with one that ends at the largest sample. All engines are
then timed in turns on the first sample of the tuned shape. It prints Markdown.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

import precbisect
from precbisect.api.arguments import load_planned
from precbisect.backends.base import Setup, Variant
from precbisect.backends.tensorrt.backend import TensorRT

TURNS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--builds", type=int, default=2, help="of each profile, since builds differ")
    parser.add_argument("--also", nargs="*", default=[], help="other largest shapes, each for every input")
    given = parser.parse_args()
    model = given.folder / "model.onnx"
    result = precbisect.find_culprit_layers(
        model, given.folder / "samples", backend="tensorrt", measure_latency=False
    )
    print(result, file=sys.stderr)
    feeds = [dict(np.load(path)) for path in sorted((given.folder / "samples").glob("*.npz"))]
    roomy = result.plan.shapes
    tight = {
        n: replace(r, max=tuple(np.max([f[n].shape for f in feeds], 0).tolist())) for n, r in roomy.items()
    }
    others = [
        {name: replace(r, max=tuple(map(int, shape.split("x")))) for name, r in roomy.items()}
        for shape in given.also
    ]
    feed = next(feed for feed in feeds if all(feed[name].shape == r.opt for name, r in roomy.items()))
    planned = load_planned(model, result.plan, False, None, None)
    assignment = planned.candidate.assignment
    with tempfile.TemporaryDirectory() as scratch:
        engines = {
            Path(scratch, f"{at}.engine"): each
            for at, each in enumerate([roomy, tight, *others] * given.builds)
        }
        result.save_engine(first := next(iter(engines)))
        print(precbisect.verify_plan(model, result.plan, given.folder / "unseen", engine=first).verdict)
        variants = {
            path: Variant(assignment.typing(planned.model), assignment.options, each)
            for path, each in engines.items()
        }
        for path in list(engines)[1:]:
            # A builder that is kept would reuse its timings.
            with closing(TensorRT("tensorrt", Setup())) as backend:
                backend.build(assignment.model(planned.model), variants[path], path)
        timings: dict[Path, list[float]] = {path: [] for path in engines}
        with closing(TensorRT("tensorrt", Setup())) as backend:
            for path in [*engines] * TURNS:
                backend.prepare(assignment.model(planned.model), variants[path], path)
                timings[path].append(backend.latency(feed))
    print("\n| Largest shape | Latency, ms |\n|---|---|")
    for path, profile in engines.items():
        print(f"| {next(iter(profile.values())).max} | {statistics.median(timings[path]):.4f} |")


if __name__ == "__main__":
    main()
