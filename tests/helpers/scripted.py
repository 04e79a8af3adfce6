"""A faulty backend with a real worker. `python -m tests.helpers.scripted FOLDER ACCIDENT ARGS` drives it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from precbisect import cli
from precbisect.backends import choice
from precbisect.backends.worker import Worker
from tests.helpers.commands import save_case
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import Builder, normal
from tests.helpers.paths import ROOT
from tests.helpers.runtimes import Runtime, wait_for

ENGINE_BYTES = 40_000
# Only the engine has these faults, so finding them takes builds.
NOISY = {"mix1": 0.1, "mix4": 0.1}


def chain(offset=0.0):
    """Six blocks and five samples. With an offset, two blocks cancel, which only bisection can mend."""
    g = Builder()
    value = g.input("x", [4, 16])
    for block in range(6):
        value = g.op("MatMul", f"mix{block}", value, np.linalg.qr(normal(16, 16, seed=block))[0])
        if offset and block in (1, 4):
            value = g.op("Sub", f"lower{block}", g.op("Add", f"lift{block}", value, offset), offset)
        value = g.op("LeakyRelu", f"bend{block}", value, alpha=0.9)
    scales = (3.0, 1.0, 0.5, 2.0, 0.7)
    samples = [{"x": normal(4, 16, seed=10 + seed, scale=scale)} for seed, scale in enumerate(scales)]
    return g.model((value, [4, 16])), samples


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass(frozen=True)
class Script:
    folder: Path
    # What happens at the nth build in the folder, counted from 1 across all runs.
    accidents: dict = field(default_factory=dict)
    faults: Faults = field(default_factory=lambda: Faults(noisy=NOISY))

    @property
    def marker(self):
        """Holds the worker's process id once an accident has begun."""
        return self.folder / "marker"

    def builds(self):
        """What each build that was begun was of."""
        log = self.folder / "builds.log"
        return log.read_text().splitlines() if log.exists() else []

    def install(self, monkeypatch, name="scripted"):
        monkeypatch.setitem(choice._BY_NAME, name, {name: partial(ScriptedBackend, self)})
        return self


class ScriptedBackend(FaultyBackend):
    engine_bytes = ENGINE_BYTES

    def __init__(self, script, setup):
        super().__init__(script.faults, setup)
        self.script = script
        self.runtime = Worker(Runtime, {}, setup.limits.build_seconds)

    def prepare(self, model, variant, engine):
        if not engine.exists():
            with (self.script.folder / "builds.log").open("a") as log:
                log.write(json.dumps([sorted(variant.typing.pinned), variant.exposed]) + "\n")
            self._suffer(self.script.accidents.get(len(self.script.builds())))
        super().prepare(model, variant, engine)

    def _suffer(self, accident):
        if isinstance(accident, int):
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (accident, accident))
        elif accident == "die after the build":
            pid = self.runtime.call("act", "mutter")
            psutil.Process(pid).kill()
            wait_for(lambda: is_gone(pid))
        else:
            self.runtime.call("act", accident, accident and self.script.marker)

    def run(self, sample):
        self.runtime.call("act")
        return super().run(sample)

    def close(self):
        self.runtime.close()
        super().close()


def environment():
    return {**os.environ, "PYTHONPATH": str(ROOT)}


if __name__ == "__main__":
    # A test runner in the background hands down an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # By their importable names, so that they can reach a cluster's workers.
    from tests.helpers import scripted

    script = scripted.Script(Path(sys.argv.pop(1)), dict([json.loads(sys.argv.pop(1))]))
    choice._BY_NAME["scripted"] = {"scripted": partial(scripted.ScriptedBackend, script)}
    cli.main()


def arguments(folder):
    model, inputs = save_case(folder, *chain())
    return ["find", model, "--inputs", inputs, "--backend", "scripted", "--out", str(folder / "out")]


@contextmanager
def started(folder, command, accident):
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.helpers.scripted", folder, json.dumps(accident), *command],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()
