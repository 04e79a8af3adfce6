"""One trtexec on one machine: asking what it offers, building an engine, and running it."""

import json
import re
import statistics
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from precbisect.backends.base import Setup
from precbisect.backends.trtexec import tensors
from precbisect.backends.trtexec.flags import by_input, shape_flag
from precbisect.backends.trtexec.machine import NOT_FOUND, Finished, Machine, ThisMachine
from precbisect.backends.trtexec.offer import Offer
from precbisect.backends.trtexec.ssh import SshHost
from precbisect.common.files import writing
from precbisect.common.signature import Array, Shape, Tensors
from precbisect.errors import BackendError, BuildError, OptionError

ENGINE, CACHE = "model.engine", "timing.cache"
_OUTPUTS, _TIMES = "outputs.json", "times.json"
_ONCE = ("--iterations=1", "--warmUp=0", "--duration=0")
_TIMED = ("--warmUp=300", "--duration=1", f"--exportTimes={_TIMES}")
_MESSAGE_CHARACTERS = 1500
# Signals as Python and as a shell report them: SIGKILL, and then SIGINT and SIGTERM too.
_KILLED = (-9, 137)
_CUT_SHORT = (*_KILLED, -2, 130, -15, 143)
# With these words trtexec goes on, using a size or values of its own choice.
_NO_RANGE = re.compile(r"Dynamic dimensions required for input: (.*), but no shapes")
_MADE_UP = re.compile(r"Using random values for input (.*?)\r?$", re.MULTILINE)
_NO_VALUES = re.compile(r"Values missing for input shape tensor: (.*?) ?Automatically")


class Feed:
    """One sample, as trtexec takes it."""

    def __init__(
        self, sample: Tensors, dynamic: Collection[str], shape_inputs: Collection[str], has_int64: bool
    ) -> None:
        # With INT64, trtexec reads a shape's file at a width of its own, so the flag alone gives the values.
        self.arrays = {name: a for name, a in sample.items() if not (has_int64 and name in shape_inputs)}
        self.dtypes = {name: tensors.engine_dtype(a.dtype, has_int64) for name, a in self.arrays.items()}
        self.shapes: Mapping[str, Shape] = {
            name: tuple(array.reshape(-1).tolist()) if name in shape_inputs else array.shape
            for name, array in sample.items()
            if name in dynamic or name in shape_inputs
        }


class Program:
    """The folder holds at most one engine."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self._path, seconds = str(setup.trtexec or "trtexec"), setup.limits.build_seconds
        self._where = f"on '{setup.host}'" if setup.host else "on this machine"
        self.machine: Machine = (
            SshHost(setup.host, self._path, folder, seconds)
            if setup.host
            else ThisMachine(self._path, folder, seconds)
        )
        self._device = [] if setup.device is None else [f"--device={setup.device}"]

    @cached_property
    def offer(self) -> Offer:
        manual = self.machine.run(["--help"], (), ())
        if manual.status == NOT_FOUND and "shared librar" not in manual.log:
            raise BackendError(f"there is no program '{self._path}' {self._where}; name it with --trtexec")
        if "--loadEngine" not in manual.log:
            raise BackendError(
                f"'{self._path}' {self._where} does not answer as trtexec does: {_why(manual)}"
            )
        # It names its GPU and its version before it looks for the engine.
        probe = self.machine.run([*self._device, "--loadEngine=none"], (), ())
        gpu = re.search(r"Selected Device: (.*\S)", probe.log)
        version = re.search(r"TensorRT version: (\d+(?:\.\d+)+)", probe.log)
        if not gpu or not version or re.search("(Unable to open|Could not load) library", probe.log):
            raise BackendError(f"trtexec cannot start TensorRT on a GPU {self._where}: {_why(probe)}")
        return Offer.read(manual.log, version[1], gpu[1])

    @cached_property
    def common_flags(self) -> list[str]:
        flags = list(self._device)
        for path in self._setup.plugins.tensorrt:
            absolute, content = self.machine.library(path)
            if content is None:
                raise OptionError(
                    f"There is no TensorRT plugin library '{absolute}' {self._where}. Give its path there."
                )
            # Older plugins register themselves as they load. Newer ones wait to be asked.
            choices = ["--dynamicPlugins"] * (b"setLoggerFinder" in content)
            [flag, *_] = *self.offer.among(*choices, "--staticPlugins"), "--plugins"
            flags.append(f"{flag}={absolute}")
        return flags

    def build(self, flags: Sequence[str], reads: Sequence[str]) -> None:
        """Leave the engine in the folder."""
        stop = self.offer.among("--skipInference", "--buildOnly")[:1]
        arguments = [*flags, f"--saveEngine={ENGINE}", *stop, *self.common_flags]
        finished = self.machine.run(arguments, reads, (ENGINE, CACHE))
        if found := _NO_RANGE.search(finished.log):
            raise OptionError(
                f"TensorRT needs the range of the input '{found[1]}'. Give samples with --inputs."
            )
        self._require(finished, [ENGINE], "build the engine")

    def _require(self, finished: Finished, patterns: Sequence[str], action: str) -> None:
        """trtexec may crash on its way out with its work done, so a bad status alone is no failure."""
        is_written = any(True for pattern in patterns for _ in self._folder.glob(pattern))
        if not is_written or finished.status in _CUT_SHORT or "\n&&&& FAILED" in finished.log:
            raise BuildError(f"trtexec cannot {action}: {_why(finished)} (TensorRT {self.offer.version})")

    @contextmanager
    def _inference(self, feed: Feed, flags: Sequence[str], writes: Sequence[str]) -> Iterator[str]:
        """Run the engine and yield the log. The files that it wrote last as long as the context."""
        files = {name: f"input{number}.bin" for number, name in enumerate(feed.arrays)}
        try:
            with writing(self._folder):
                for name, file in files.items():
                    tensors.write_input(self._folder / file, feed.arrays[name], feed.dtypes[name])
            arguments = [
                f"--loadEngine={ENGINE}",
                *by_input("--loadInputs", files),
                *shape_flag("--shapes", feed.shapes),
                # From TensorRT 11, nothing is copied to or from the GPU unless that is asked for.
                *self.offer.among("--includeDataTransfers", "--noCudaGraph"),
                *flags,
                *self.common_flags,
            ]
            finished = self.machine.run(arguments, [ENGINE, *files.values()], writes)
            self._require(finished, writes, "run the engine")
            if lacking := set(_MADE_UP.findall(finished.log)) - feed.shapes.keys():
                raise BuildError(
                    f"The engine has an input '{min(lacking)}' that the model lacks. "
                    "Give the model that it was built from."
                )
            if found := _NO_VALUES.search(finished.log):
                raise BuildError(
                    f"The engine takes '{found[1]}' for a shape, which it is not in the model. "
                    "Give the model that it was built from."
                )
            yield finished.log
        finally:
            self.machine.remove(["input*.bin", "*.raw", ".*.raw", *writes])

    def outputs(self, feed: Feed, wanted: dict[str, np.dtype[Any]]) -> dict[str, Array]:
        """Raw files are exact and quick. JSON has six digits, and serves where they do not."""
        if "--dumpRawBindingsToFile" in self.offer.flags and tensors.have_raw_files(list(wanted)):
            with self._inference(feed, [*_ONCE, "--dumpRawBindingsToFile"], tensors.RAW_OUTPUTS) as log:
                outputs = tensors.read_raw(self._folder, wanted)
            for name, dtype in tensors.input_dtypes(log).items():
                if feed.dtypes.get(name, dtype) != dtype:
                    raise BuildError(
                        f"The engine takes the input '{name}' as {dtype}, and the model as "
                        f"{feed.dtypes[name]}. Build it without --inputIOFormats."
                    )
            if outputs is not None:
                return outputs
        with self._inference(feed, [*_ONCE, f"--exportOutput={_OUTPUTS}"], [_OUTPUTS]):
            return tensors.read_json(self._folder / _OUTPUTS, wanted)

    def latency(self, feed: Feed) -> float:
        with self._inference(feed, _TIMED, [_TIMES]):
            try:
                runs = json.loads((self._folder / _TIMES).read_bytes())
                return float(statistics.median(run["computeMs"] for run in runs))
            except (ValueError, KeyError) as error:
                raise BuildError(
                    f"trtexec wrote times that cannot be read: {error}. Pass --no-latency."
                ) from error


def _why(finished: Finished) -> str:
    """The error lines of a log, or else its end. The lines that repeat the command say nothing."""
    lines = [line for line in finished.log.splitlines() if line.strip() and not line.startswith("&&&&")]
    errors = [line.partition("[E] ")[2] for line in lines if "[E] " in line]
    words = " ".join(dict.fromkeys(errors)) or " ".join(lines[-2:])
    fate = (
        "it was killed, as when memory runs out"
        if finished.status in _KILLED
        else f"status {finished.status}"
    )
    return f"{textwrap.shorten(words, _MESSAGE_CHARACTERS)} [{fate}]".strip()
