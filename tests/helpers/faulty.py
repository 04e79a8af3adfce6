"""A wrapper round the emulator that injects real builders' faults. It is no evidence about them."""

import os
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from precbisect.backends import choice
from precbisect.backends.base import Backend, Capabilities
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.remedies import other_options
from precbisect.backends.worker import Worker
from precbisect.common.files import write_file
from precbisect.plan.schema import Environment
from precbisect.precision.typing_rules import decide


@dataclass(frozen=True)
class Faults:
    # These nodes' outputs get relative noise of this size...
    noisy: dict = field(default_factory=dict)
    # ...only in FP16, unless this says otherwise...
    in_fp32_too: bool = False
    # ...or unless they are pinned, for nodes whose type is left to the builder...
    until_pinned: bool = False
    # ...and not if the tensor given here for a node is marked as an output, or these builder options are set.
    mended_by_marking: dict = field(default_factory=dict)
    # The ops that keep a tensor apart as marking it does.
    barrier_ops: tuple = ("Slice",)
    mended_by_options: dict | None = None
    # The builder quietly keeps everything in FP32.
    ignores_fp16: bool = False
    # Or it does so, and has no other fault, once one of these nodes is pinned.
    fp32_if_pinned: tuple = ()
    # Or once one of these tensors is marked as an output.
    fp32_if_marked: tuple = ()
    # No engine can be built with one of these nodes pinned.
    unbuildable: tuple = ()
    # Nor with only some of these pinned.
    one_kernel: tuple = ()
    # Nor with one of these in INT8.
    unbuildable_in_int8: tuple = ()
    # These nodes get such noise only in INT8.
    noisy_in_int8: dict = field(default_factory=dict)
    # What each pin, kind of barrier, LayerNormalization or "INT8" adds to a latency of 1 ms.
    slow_pins: dict = field(default_factory=dict)
    # What the builder's process does on its nth build, counted from 1: "crash", "hang", "oom" or "raise".
    accidents: dict = field(default_factory=dict)
    # A file that gets a line for each build and timing, with its start and end.
    log: Path | None = None
    missing_ops: tuple = ()
    build_seconds: float = 0.0
    route: str = "constraints"
    gpu: str = "Faulty GPU"


class BuilderProcess:
    """Lives in a real worker process."""

    def build(self, accident):
        if accident:
            os.write(2, b"[TRT] the builder's last words\n")
        if accident == "crash":
            os.abort()
        if accident == "oom":
            os.kill(os.getpid(), 9)
        if accident == "hang":
            time.sleep(600)
        if accident == "raise":
            raise RuntimeError("no tactic conforms")
        return os.getpid()


class NoisyInterpreter(Interpreter):
    noise: dict

    def evaluate(self, node, inputs, *arguments, **options):
        outputs = super().evaluate(node, inputs, *arguments, **options)
        if node.id in self.noise:
            signs = np.random.default_rng(0).choice(np.float32([-1, 1]), outputs[0].shape)
            outputs[0] = outputs[0] * (1 + np.float32(self.noise[node.id]) * signs)
        return outputs


class FaultyBackend(Backend):
    capabilities = Capabilities(builds_engines=True)
    engine_bytes = 16

    def __init__(self, faults, setup):
        self.faults, self.setup = faults, setup
        self.builds = 0
        self.worker = Worker(BuilderProcess, {}, setup.limits.build_seconds)

    def describe(self, options):
        return Environment(
            backend="tensorrt", route=self.faults.route, versions={"faulty": "1"}, gpu=self.faults.gpu
        )

    def missing_ops(self):
        return frozenset(self.faults.missing_ops)

    def remedies(self, options):
        return other_options(options, sources=(), levels=(2,))

    def build(self, model, variant, engine):
        faults = self.faults
        self.builds += 1
        if faults.accidents:
            self.worker.call("build", faults.accidents.get(self.builds))
        is_split = len({name in variant.typing.pinned for name in faults.one_kernel}) > 1
        is_split |= not variant.typing.in_int8_kernels.isdisjoint(faults.unbuildable_in_int8)
        if is_split or not variant.typing.pinned.isdisjoint(faults.unbuildable):
            self.worker.call("build", "raise")
        self._spend("build", faults.build_seconds)
        # No two builds give the same bytes.
        write_file(engine, os.urandom(self.engine_bytes))

    def prepare(self, model, variant, engine):
        faults = self.faults
        if not engine.exists():
            self.build(model, variant, engine)
        wanted = faults.mended_by_options
        mended = wanted and all(getattr(variant.options, name) == value for name, value in wanted.items())
        marked = {*variant.exposed, *model.graph.outputs}
        barriers = [node for node in model.nodes.values() if node.id.endswith("__barrier")]
        marked |= {name for n in barriers if n.op_type in faults.barrier_ops for name in n.inputs + n.outputs}
        falls_back = not variant.typing.pinned.isdisjoint(faults.fp32_if_pinned)
        falls_back |= not set(variant.exposed).isdisjoint(faults.fp32_if_marked)
        interpreter = NoisyInterpreter(model)
        interpreter.noise = {
            name: size
            for name, size in faults.noisy.items()
            if not (mended or falls_back or faults.mended_by_marking.get(name) in marked)
            and (
                faults.in_fp32_too
                or name in variant.typing.low_nodes
                or (faults.until_pinned and name not in variant.typing.pinned)
            )
        }
        int8 = variant.typing.in_int8_kernels
        interpreter.noise |= {name: size for name, size in faults.noisy_in_int8.items() if name in int8}
        self.pins = variant.typing.pinned | {node.op_type for node in barriers}
        self.pins |= {"LayerNormalization"} & {node.op_type for node in model.nodes.values()}
        self.pins |= {"INT8"} if int8 else set()
        if faults.ignores_fp16 or falls_back:
            variant = replace(variant, typing=decide(model, model.pinnable))
        self.emulator = Emulator(self.setup, interpreter)
        self.emulator.prepare(model, variant, engine)

    def run(self, sample):
        return self.emulator.run(sample)

    def latency(self, sample):
        self._spend("timing", self.faults.build_seconds / 2)
        return 1 + sum(self.faults.slow_pins.get(name, 0) for name in self.pins)

    def _spend(self, what, seconds):
        start = time.monotonic()
        time.sleep(seconds)
        if self.faults.log:
            with self.faults.log.open("a") as log:
                log.write(f"{what} {start} {time.monotonic()} {self.setup.device}\n")

    def close(self):
        self.worker.close()


def install(monkeypatch, **faults):
    """Make `backend="faulty"` open a backend with these faults."""
    monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": partial(FaultyBackend, Faults(**faults))})
