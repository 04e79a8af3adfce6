"""Opening the backends, and running the reference that everything is measured against."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnx import helper

from precbisect.api.subject import Subject
from precbisect.backends import choice
from precbisect.backends.base import Setup
from precbisect.backends.emulator.backend import EMULATED, Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.reference import UnknownOperator, run_reference
from precbisect.backends.tensorrt.backend import HOW_TO_INSTALL, installed_modules
from precbisect.errors import BackendError, OptionError
from precbisect.files import StrPath
from precbisect.graph.model import Model
from precbisect.options import Limits, Plugins, Progress, Workers
from precbisect.plan import TYPING_RULES, Environment
from precbisect.signature import Array, Tensors
from precbisect.trials import store
from precbisect.trials.cluster import connect
from precbisect.trials.judge import Judge
from precbisect.trials.ledger import Ledger
from precbisect.trials.pool import Order, Pool
from precbisect.trials.tasks import Candidate, Job
from precbisect.version import __version__

_log = logging.getLogger("precbisect")
_EXECUTOR_JOBS = 2


@dataclass(frozen=True)
class Facilities:
    """Where and how the work is done. None stands for the default."""

    backend: str = "auto"
    limits: Limits | None = None
    plugins: Plugins | None = None
    workers: Workers | None = None
    work_dir: StrPath | None = None
    progress: Progress | None = None


@dataclass
class Bench:
    # Gives the verdict.
    judge: Judge
    # Where trials are cheap: the emulator, unless it cannot run the model.
    rehearsal: Judge
    interpreter: Interpreter
    # The samples as the interpreter needs them.
    samples: Sequence[Tensors]
    trace_bytes: int
    notes: list[str] = field(default_factory=list)


@contextmanager
def open_bench(subject: Subject, facilities: Facilities, *, split_samples: bool = False) -> Iterator[Bench]:
    def progress(message: str) -> None:
        _log.info("%s", message)
        if facilities.progress:
            facilities.progress(message)

    limits, plugins = facilities.limits or Limits(), facilities.plugins or Plugins()
    workers = facilities.workers or Workers()
    openers = choice.openers(facilities.backend)
    libraries = [_library_hash(path) for path in (*plugins.tensorrt, *plugins.onnxruntime)]
    model, samples, ledger = subject.model, subject.samples, Ledger(limits, progress)
    with ExitStack() as stack:
        folder = Path(
            facilities.work_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="precbisect-"))
        )
        setup = Setup(plugins, limits, scratch=stack.enter_context(store.claim(folder, progress)))
        executor: Executor | None = workers.executor
        jobs = workers.jobs or len(workers.devices) or (_EXECUTOR_JOBS if executor else 1)
        if workers.scheduler:
            executor, threads = stack.enter_context(connect(workers.scheduler))
            jobs = workers.jobs or threads
        interpreter = Interpreter(model, plugins.onnxruntime)
        # Local emulators share the rounded weights. Each has its share of the memory for kept tensors.
        shared = replace(setup, limits=replace(limits, memory_mib=max(1, limits.memory_mib // jobs)))
        local = Order(partial(Emulator, interpreter=interpreter), shared, subject.candidate.options)

        passed_over: dict[str, list[str]] = {}
        for label, opener in openers.items():
            progress(f"Starting {label}")
            order = Order(opener, setup, subject.candidate.options, workers.devices)
            pool = stack.enter_context(
                closing(Pool(local if opener is Emulator and not executor else order, jobs, executor))
            )
            try:
                environment = pool.describe()
                break
            except BackendError as error:
                pool.close()
                passed_over.setdefault(str(error).rstrip("."), []).append(label)
        else:
            advice = (
                f"; {HOW_TO_INSTALL}" if facilities.backend == "tensorrt" and not installed_modules() else ""
            )
            raise BackendError(
                f"The backend '{facilities.backend}' does not work here: {'; '.join(passed_over)}{advice}. "
                "The emulator needs no GPU."
            )
        notes = [f"Passed over {' and '.join(labels)}: {reason}." for reason, labels in passed_over.items()]

        def judge_on(pool: Pool, environment: Environment, references: Sequence[Tensors]) -> Judge:
            key = store.digest(
                *(__version__, TYPING_RULES, model.identity.sha256, model.identity.plugin_ops, libraries),
                *(samples.digest, samples.profile, environment.model_dump()),
            )
            job_key = f"{key}/{len(references)}"
            job = Job(job_key, environment, model, samples.items, samples.profile, subject.target, references)
            judge = Judge(job, pool, store.Store(folder / "trials" / key), ledger)
            if split_samples:
                judge.active = [index for index in judge.active if index not in samples.held_out]
            return judge

        progress(f"Running the FP32 reference on {len(samples.items)} sample(s)")
        try:
            references = run_reference(model, samples.items, setup)
        except UnknownOperator:
            if environment.backend != "tensorrt":
                raise
            notes.append("ONNX Runtime cannot run this model, so the FP32 engine is the reference.")
            recorded, engine_references = _engine_reference(subject, judge_on(pool, environment, ()))
            judge = judge_on(pool, environment, engine_references)
            yield Bench(judge, judge, interpreter, recorded, limits.memory_mib << 20, notes)
            return
        judge = rehearsal = judge_on(pool, environment, references)
        if not judge.emulated:
            rehearsal = judge_on(stack.enter_context(closing(Pool(local, 1))), EMULATED, references)
        yield Bench(judge, rehearsal, interpreter, samples.items, limits.memory_mib << 20, notes)


def _library_hash(path: StrPath) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError as error:
        raise OptionError(f"Cannot read the library '{path}': {error.strerror}. Check its path.") from error


def _engine_reference(subject: Subject, judge: Judge) -> tuple[list[Tensors], list[Tensors]]:
    """The samples with the plugins' outputs added, so that the rest can be traced, and the model's outputs."""
    model, items = subject.model, subject.samples.items
    foreign = tuple(name for node in model.foreign_nodes() for name in node.outputs if name)
    fp32 = Candidate(model.pinnable, options=subject.candidate.options, exposed=foreign)
    results = judge.collect(fp32, range(len(items)))
    recorded: list[Tensors] = [
        sample | {name: _as_declared(model, name, result[name]) for name in foreign}
        for sample, result in zip(items, results, strict=True)
    ]
    return recorded, [{name: result[name] for name in model.graph.outputs} for result in results]


def _as_declared(model: Model, name: str, value: Array) -> Array:
    declared = model.types.get(name)
    return (
        value.astype(helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)) if declared else value
    )
