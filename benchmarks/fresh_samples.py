"""How often does a plan that meets its target miss it on fresh samples, and was the user warned?

    python benchmarks/fresh_samples.py [--graphs 200] [--samples 4] [--fresh 16]

Each seed gives a small random graph with the usual FP16 faults. Every third one takes padded token ids, some
of them rare. `find` sees a few samples on the emulator, and `verify` then sees fresh ones from the same
distribution, with no edge samples. It prints Markdown.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import precbisect
from precbisect.common.spelling import number, percent

WIDTH = 32
FAR = 10
VOCABULARY, LENGTH = 500, 12


class RandomGraph:
    """A chain of blocks over `(rows, WIDTH)`, each of which takes and gives values of about unit size."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.rows = int(self.random.choice([1, 4, 16]))
        # Real inputs differ in loudness as well as in detail.
        self.loudness = float(self.random.choice([0, 0.3]))
        self.blocks = [
            BLOCKS[at] for at in self.random.integers(len(BLOCKS), size=self.random.integers(2, 6))
        ]
        self.takes_tokens = seed % 3 == 2
        x = self._embedded() if self.takes_tokens else "x"
        for block in self.blocks:
            x = block(self, x)
        x = self._pooled(x) if self.takes_tokens else x
        declare = helper.make_tensor_value_info
        inputs = [declare("x", onnx.TensorProto.FLOAT, [self.rows, WIDTH])]
        if self.takes_tokens:
            inputs = [declare(name, onnx.TensorProto.INT64, [self.rows, LENGTH]) for name in ("ids", "mask")]
        outputs = [declare(x, onnx.TensorProto.FLOAT, [self.rows, WIDTH])]
        graph = helper.make_graph(self.nodes, f"random{seed}", inputs, outputs, self.constants)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def dense(self, x: str, gain: float = 1.0) -> str:
        return self.op("MatMul", x, self.random.standard_normal((WIDTH, WIDTH)) * gain / WIDTH**0.5)

    def between(self, low: float, high: float) -> float:
        """Evenly over the orders of magnitude, so that some faults only just show and some only just hide."""
        return float(np.exp(self.random.uniform(np.log(low), np.log(high))))

    def normalised(self, x: str, epsilon: float = 1e-6) -> str:
        mean = self.op("ReduceMean", self.op("Mul", x, x), axes=[-1])
        return self.op("Div", x, self.op("Sqrt", self.op("Add", mean, epsilon)))

    def transposed(self, x: str) -> str:
        return self.op("Transpose", x, perm=[0, 2, 1] if self.takes_tokens else [1, 0])

    def masked(self, scores: str) -> str:
        if not self.takes_tokens:
            return scores
        hidden = self.op("Sub", 1.0, self.transposed(self._shown))
        return self.op("Add", scores, self.op("Mul", hidden, self.random.choice([-1e4, -1e9, -3e38])))

    def _embedded(self) -> str:
        """Rows differ in size, a few have one large value, and that of the padding may be zero."""
        table = self.random.standard_normal((VOCABULARY, WIDTH)) * self.random.lognormal(
            0, 0.3, (VOCABULARY, 1)
        )
        table[self.random.integers(VOCABULARY, size=3), 0] = self.between(3, 100)
        table[0] *= self.random.integers(2)
        shape = numpy_helper.from_array(np.array([self.rows, LENGTH, 1]), "mask_shape")
        self.constants.append(shape)
        self._shown = self.op("Cast", self.op("Reshape", "mask", shape.name), to=onnx.TensorProto.FLOAT)
        return self.op("Gather", table, "ids")

    def _pooled(self, x: str) -> str:
        total, count = (
            self.op("ReduceMean", v, axes=[1], keepdims=0)
            for v in (self.op("Mul", x, self._shown), self._shown)
        )
        return self.op("Div", total, self.op("Max", count, 1e-9))

    def _tokens(self) -> dict[str, NDArray[Any]]:
        """Ids follow Zipf's law, and one row in twenty is empty."""
        weights = 1 / np.arange(1, VOCABULARY)
        ids = 1 + self.random.choice(VOCABULARY - 1, (self.rows, LENGTH), p=weights / weights.sum())
        lengths = self.random.integers(1, LENGTH + 1, (self.rows, 1)) * (
            self.random.random((self.rows, 1)) > 0.05
        )
        mask = (np.arange(LENGTH) < lengths).astype(np.int64)
        return {"ids": ids * mask, "mask": mask}

    def samples(self, count: int) -> list[dict[str, NDArray[Any]]]:
        if self.takes_tokens:
            return [self._tokens() for _ in range(count)]
        scales = self.random.lognormal(0, self.loudness, count)
        return [
            {"x": (s * self.random.standard_normal((self.rows, WIDTH))).astype(np.float32)} for s in scales
        ]

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name


def mlp(g: RandomGraph, x: str) -> str:
    return g.op("Add", x, g.dense(g.op("Relu", g.dense(x))))


def loud_norm(g: RandomGraph, x: str) -> str:
    return g.normalised(g.dense(x, g.between(20, 2000)))


def faint_norm(g: RandomGraph, x: str) -> str:
    return g.normalised(g.dense(x, g.between(1e-5, 1e-2)), 1e-12)


def large_values(g: RandomGraph, x: str) -> str:
    gain = g.between(3e3, 1e5)
    return g.dense(g.op("Div", g.op("Relu", g.dense(x, gain)), gain), 1.5)


def cancellation(g: RandomGraph, x: str) -> str:
    offset = g.between(5, 2000)
    return g.op("Sub", g.op("Add", g.dense(x), offset), offset)


def written_out_softmax(g: RandomGraph, x: str) -> str:
    powers = g.op("Exp", g.dense(x, g.between(1, 5)))
    return g.op("Tanh", g.dense(g.op("Div", powers, g.op("ReduceMean", powers, axes=[-1]))))


def sharp_attention(g: RandomGraph, x: str) -> str:
    scores = g.op("MatMul", g.dense(x, g.between(0.2, 10)), g.transposed(g.dense(x)))
    return g.op("Add", x, g.op("MatMul", g.op("Softmax", g.masked(scores)), g.dense(x)))


def phases(g: RandomGraph, x: str) -> str:
    return g.op("Sin", g.dense(x, g.between(1, 100)))


BLOCKS: tuple[Callable[[RandomGraph, str], str], ...] = (
    *(mlp, mlp, loud_norm, faint_norm, large_values),
    *(cancellation, written_out_softmax, sharp_attention, phases),
)


@dataclass(frozen=True)
class Run:
    seed: int
    graph: RandomGraph
    result: precbisect.Result
    fresh: precbisect.Verification


def run(seed: int, samples: int, fresh: int) -> Run | None:
    """None if the search itself says that the target is not met."""
    graph = RandomGraph(seed)
    result = precbisect.find_culprit_layers(graph.model, graph.samples(samples), backend="emulator")
    if not result.target_met:
        return None
    checked = precbisect.verify_plan(
        graph.model, result.plan, graph.samples(fresh), backend="emulator", edges="none"
    )
    return Run(seed, graph, result, checked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--graphs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=4, help="that the search sees")
    parser.add_argument("--fresh", type=int, default=16, help="that check its plan")
    arguments = parser.parse_args()
    print("| Seed | Blocks | Pins | Error | On fresh samples | Warned |\n|---|---|---|---|---|---|")
    met = warned = 0
    misses, shares = [], []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.graphs):
        if not (found := run(seed, arguments.samples, arguments.fresh)):
            continue
        met += 1
        shares.append(1 - found.result.fp16_share)
        warned += bool(found.result.warnings)
        if not found.fresh.target_met:
            misses.append((not 1 - found.fresh.margin <= FAR, bool(found.result.warnings)))
            cells = [
                str(seed),
                ", ".join(["tokens"] * found.graph.takes_tokens + [b.__name__ for b in found.graph.blocks]),
                str(len(found.result.culprits)),
                number(found.result.plan.error_after),
                number(found.fresh.error),
                "yes" if found.result.warnings else "no",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    counts = {
        "Miss on fresh samples": len(misses),
        f"Miss by over {FAR} times": sum(far for far, _ in misses),
        f"Miss by over {FAR} times with no warning": sum(far and not told for far, told in misses),
        "Miss with no warning": sum(not told for _, told in misses),
        "Carry a warning": warned,
    }
    print(f"\nOf {arguments.graphs} graphs, {met} got a plan that meets the target (emulated). Of those:\n")
    for label, count in counts.items():
        print(f"- {label}: {count} ({percent(count / max(met, 1))})")
    print(f"- Work in FP32, on average: {percent(sum(shares) / max(met, 1))}")


if __name__ == "__main__":
    main()
