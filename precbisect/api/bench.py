"""Opening the backends, and running the reference that everything is measured against."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from onnx import helper

from precbisect.api.subject import Subject
from precbisect.backends.base import Setup
from precbisect.backends.choice import openers
from precbisect.backends.emulator.backend import EMULATED, Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.reference import UnknownOperator, run_reference
from precbisect.errors import OptionError
from precbisect.files import StrPath
from precbisect.graph.model import Model
from precbisect.options import Limits, Plugins, Progress, Workers
from precbisect.plan import TYPING_RULES, SampleSet
from precbisect.signature import Array, Tensors
from precbisect.trials import store
from precbisect.trials.choose import Choice, choose
from precbisect.trials.judge import Judge
from precbisect.trials.ledger import Ledger
from precbisect.trials.pool import Pool, result_of
from precbisect.trials.remote import Remote, connect
from precbisect.trials.shop import Order
from precbisect.trials.tasks import Candidate, Job
from precbisect.version import __version__

_log = logging.getLogger("precbisect")
_EXECUTOR_JOBS = 2
# A missing module or driver shows at once. A builder that works takes far longer than this to start.
_QUICK_FAILURE_SECONDS = 1.0


@dataclass(frozen=True)
class Facilities:
    """Where and how the work is done. None stands for the default."""

    backend: str = "auto"
    limits: Limits | None = None
    plugins: Plugins | None = None
    workers: Workers | None = None
    work_dir: StrPath | None = None
    progress: Progress | None = None


@contextmanager
def open_bench(subject: Subject, facilities: Facilities, *, split_samples: bool = False) -> Iterator["Bench"]:
    with ExitStack() as stack:
        yield Bench(subject, facilities, split_samples, stack)


class Bench:
    """The chosen backend starts in the background, so the reference and the trace need not wait for it."""

    # Where trials are cheap: the emulator, unless it cannot run the model.
    rehearsal: Judge
    # The samples as the interpreter needs them.
    samples: Sequence[Tensors]

    def __init__(
        self, subject: Subject, facilities: Facilities, split_samples: bool, stack: ExitStack
    ) -> None:
        def progress(message: str) -> None:
            _log.info("%s", message)
            if facilities.progress:
                facilities.progress(message)

        limits, plugins = facilities.limits or Limits(), facilities.plugins or Plugins()
        self.interpreter = Interpreter(subject.model, plugins.onnxruntime)
        self.trace_bytes = limits.memory_mib << 20
        self._subject, self._ledger = subject, Ledger(limits, progress)
        self._unseen = subject.samples.held_out if split_samples else ()
        self._libraries = [_library_hash(path) for path in (*plugins.tensorrt, *plugins.onnxruntime)]
        self._is_lasting = bool(facilities.work_dir)
        # Stored measurements hold only against the reference that they were made with.
        self._reference_id = str(EMULATED.versions)
        self._folder = Path(
            facilities.work_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="precbisect-"))
        )
        setup = Setup(plugins, limits, scratch=stack.enter_context(store.claim(self._folder, progress)))
        emulator = self._start_backends(facilities, setup, stack)

        self.samples = subject.samples.items
        progress(f"Running the FP32 reference on {len(self.samples)} sample(s)")
        try:
            self._references: Sequence[Tensors] = run_reference(subject.model, self.samples, setup)
        except UnknownOperator:
            chosen = result_of(self._choice)
            if chosen.environment.backend != "tensorrt":
                raise
            self._references = ()
            self._record_engine_reference(self._judge_on(chosen))
            self.rehearsal = self._judge_on(chosen)
        else:
            self.rehearsal = self._judge_on(emulator)

    @cached_property
    def judge(self) -> Judge:
        """Gives the verdict."""
        chosen = result_of(self._choice)
        if chosen.pool is self.rehearsal.pool:
            return self.rehearsal
        return self._judge_on(chosen)

    @property
    def notes(self) -> list[str]:
        notes = list(self._choice.result().notes)
        if not self.rehearsal.emulated:
            notes.append("ONNX Runtime cannot run this model, so the FP32 engine is the reference.")
        return notes

    @property
    def warnings(self) -> list[str]:
        def has_values(array: Array) -> bool:
            return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)

        return [
            *self._subject.samples.warnings,
            *(
                f"In FP32 the output '{name}' is empty, NaN or infinite on every sample, so the verdict says "
                "nothing about it. Give samples that produce values."
                for name in self._subject.model.graph.outputs
                if not any(has_values(reference[name]) for reference in self._references)
            ),
        ]

    def _start_backends(self, facilities: Facilities, setup: Setup, stack: ExitStack) -> Choice:
        """Begin choosing, and return where emulated trials run."""
        workers, options = facilities.workers or Workers(), self._subject.candidate.options
        candidates = openers(facilities.backend)
        jobs, remote = workers.jobs or len(workers.devices), None
        if workers.scheduler:
            remote = stack.enter_context(connect(workers.scheduler, workers.jobs))
        elif workers.executor:
            remote = Remote(workers.executor, jobs or _EXECUTOR_JOBS)
        jobs = remote.jobs if remote else jobs or 1

        # Local emulators share the rounded weights. Each has its share of the memory for kept tensors.
        local_jobs = 1 if remote else jobs
        share = replace(setup.limits, memory_mib=max(1, setup.limits.memory_mib // local_jobs))
        local = Pool(
            Order(partial(Emulator, interpreter=self.interpreter), replace(setup, limits=share), options),
            local_jobs,
        )
        pools = {
            label: local
            if opener is Emulator and not remote
            else Pool(Order(opener, setup, options, workers.devices), jobs, remote)
            for label, opener in candidates.items()
        }
        chooser = futures.ThreadPoolExecutor(1)
        stack.callback(chooser.shutdown, wait=False)
        for pool in {local, *pools.values()}:
            stack.enter_context(closing(pool))
        self._choice: futures.Future[Choice] = chooser.submit(
            choose, facilities.backend, pools, self._ledger.progress
        )
        if futures.wait([self._choice], None if remote else _QUICK_FAILURE_SECONDS).done:
            chosen = self._choice.result()
            if chosen.environment.route == "emulated":
                return chosen
        return Choice(local, EMULATED, ())

    def _judge_on(self, choice: Choice) -> Judge:
        pool, environment = choice.pool, choice.environment
        subject, samples, identity = self._subject, self._subject.samples, self._subject.model.identity
        key = store.digest(
            *(__version__, TYPING_RULES, identity.sha256, identity.plugin_ops, self._libraries),
            *(samples.digest, samples.profile, self._reference_id, environment.model_dump()),
        )
        job = Job(
            key,
            environment,
            subject.model,
            samples.items,
            samples.profile,
            subject.target,
            self._references,
            SampleSet(count=len(samples.items), synthetic=samples.synthetic, sha256=samples.digest),
        )
        judge = Judge(job, pool, store.Store(self._folder, key, self._is_lasting), self._ledger)
        judge.active = [index for index in judge.active if index not in self._unseen]
        return judge

    def _record_engine_reference(self, judge: Judge) -> None:
        """The plugins' outputs join the samples, so that the rest of the model can still be traced."""
        model = self._subject.model
        foreign = tuple(name for node in model.foreign_nodes() for name in node.outputs if name)
        fp32 = Candidate(model.pinnable, options=self._subject.candidate.options, exposed=foreign)
        results = judge.collect(fp32, range(len(self.samples)))
        self._references = [{name: result[name] for name in model.graph.outputs} for result in results]
        self._reference_id = store.digest(
            [
                hashlib.sha256(value.tobytes()).hexdigest()
                for each in self._references
                for value in each.values()
            ]
        )
        self.samples = [
            {**sample, **{name: _as_declared(model, name, result[name]) for name in foreign}}
            for sample, result in zip(self.samples, results, strict=True)
        ]


def _library_hash(path: StrPath) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError as error:
        raise OptionError(f"Cannot read the library '{path}': {error.strerror}. Check its path.") from error


def _as_declared(model: Model, name: str, value: Array) -> Array:
    declared = model.types.get(name)
    return (
        value.astype(helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)) if declared else value
    )
