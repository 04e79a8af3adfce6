"""Let a model with state run on by itself, under plain FP16 and under the default plan, beside FP32.

    python benchmarks/fed_back.py MODELS_DIR silero-vad pythia-70m-cache --backend tensorrt

A decoder writes 64 greedy tokens after each unseen prompt. Any other model gets the unseen samples in turn
for 5,000 calls. The loops here share no code with the search's own run of calls. It prints Markdown.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import precbisect
from precbisect.api.arguments import load_planned
from precbisect.backends.base import OneOff, Setup, Variant
from precbisect.backends.choice import openers

Feed = dict[str, NDArray[Any]]
Run = Callable[[Feed], Feed]

TOKENS, CALLS = 64, 5000


@contextmanager
def runner(model: Path, plan: precbisect.Plan, backend: str, engine: Path, is_plain: bool) -> Iterator[Run]:
    """It loads `engine` if that file exists, and builds it if not."""
    planned = load_planned(model, plan, False, None, None)
    assignment = planned.candidate.plain_fp16 if is_plain else planned.candidate.assignment
    with closing(next(iter(openers(backend).values()))(Setup())) as opened:
        opened.prepare(
            assignment.model(planned.model),
            Variant(assignment.typing(planned.model), assignment.options, plan.shapes),
            engine,
        )
        yield lambda feed: opened.run(OneOff(feed))


def greedy(run: Run, feed: Feed, state: dict[str, str]) -> list[NDArray[Any]]:
    """The logits of each step."""
    steps = []
    for _ in range(TOKENS):
        outputs = run(feed)
        steps.append(outputs["logits"][0, -1].copy())
        feed = {name: outputs[source].copy() for name, source in state.items()} | {
            "input_ids": np.array([[steps[-1].argmax()]]),
            "position_ids": feed["position_ids"][:, -1:] + 1,
            "attention_mask": np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
        }
    return steps


def decoding(exact: Run, run: Run, feeds: list[Feed], state: dict[str, str]) -> str:
    results = []
    for feed in feeds:
        steps = enumerate(zip(greedy(exact, feed, state), greedy(run, feed, state), strict=True), start=1)
        partings = (
            f"token {at} (gap {expected.max() - expected[got.argmax()]:.3f})"
            if np.isfinite(got).all()
            else "NaN"
            for at, (expected, got) in steps
            if got.argmax() != expected.argmax()
        )
        results.append(next(partings, "same"))
    return ", ".join(results)


def streaming(exact: Run, run: Run, feeds: list[Feed], state: dict[str, str]) -> str:
    def last_thousand(call: Run) -> list[Feed]:
        carried, outputs = {}, []
        for number in range(CALLS):
            outputs.append({n: a.copy() for n, a in call(feeds[number % len(feeds)] | carried).items()})
            carried = {name: outputs[-1][source] for name, source in state.items()}
        return outputs[-1000:]

    runs, errors = (last_thousand(exact), last_thousand(run)), []
    for name in runs[0][0]:
        expected, got = (np.stack([outputs[name] for outputs in each]) for each in runs)
        errors.append(f"{name} {np.linalg.norm(got - expected) / np.linalg.norm(expected):.1e}")
    return ", ".join(errors)


def row(folder: Path, backend: str, scratch: Path, max_builds: int) -> list[str]:
    model = folder / "model.onnx"
    result = precbisect.find_culprit_layers(
        model,
        folder / "samples",
        backend=backend,
        measure_latency=False,
        limits=precbisect.Limits(max_builds=max_builds),
        progress=lambda line: print(line, file=sys.stderr),
    )
    print(result, file=sys.stderr)
    if backend != "emulator":
        result.save_engine(scratch / "mixed.engine")
    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    feeds = [dict(np.load(path)) for path in sorted((folder / "unseen").glob("*.npz"))]
    compare = decoding if "logits" in names else streaming
    cells = [
        folder.name,
        f"{result.fp32_arithmetic_nodes} of {result.arithmetic_nodes}"
        + " (missed)" * (not result.target_met),
    ]
    for engine in ("plain.engine", "mixed.engine"):
        with runner(model, result.plan, backend, scratch / engine, engine == "plain.engine") as run:
            cells.append(
                compare(
                    lambda feed: dict(zip(names, session.run(None, feed), strict=True)),
                    run,
                    feeds,
                    result.plan.state,
                )
            )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--backend", choices=("emulator", "tensorrt"), default="emulator")
    parser.add_argument("--max-builds", type=int, default=precbisect.Limits.max_builds)
    given = parser.parse_args()
    print("| Model | FP32 nodes | Plain FP16 | With the plan |\n|---|---|---|---|", flush=True)
    for name in given.names:
        with tempfile.TemporaryDirectory() as scratch:
            cells = row(given.models_dir / name, given.backend, Path(scratch), given.max_builds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
