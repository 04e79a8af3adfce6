"""One run: its backends, the FP32 reference that makes a problem, and the two oracles on that problem."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from onnx import helper

from precbisect.backends import choice
from precbisect.backends.base import Opener, Setup
from precbisect.backends.emulator import offloading
from precbisect.backends.emulator.backend import EMULATED, Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.emulator.kernels import free_idle_memory
from precbisect.backends.reference import Reference, UnknownOperator
from precbisect.backends.spilling import Spiller
from precbisect.common.files import StrPath, reading, sha256_of
from precbisect.common.notes import Event, Note, note
from precbisect.common.options import Limits, Plugins, Progress, Trtexec, Workers
from precbisect.common.signature import Array, Tensors
from precbisect.common.spelling import counted
from precbisect.edges.make import SIZED_SAMPLES, EdgeMaker
from precbisect.edges.reruns import Reruns
from precbisect.edges.spreads import spreads_of
from precbisect.edges.state import find_state
from precbisect.errors import OptionError
from precbisect.graph.model import Model
from precbisect.graph.parsing import options_for, unparsed_nodes
from precbisect.graph.widening import was_widened, weights_rounded_to
from precbisect.plan.schema import TYPING_RULES, BuildOptions, EdgeKind, SampleSet
from precbisect.precision.assignment import Assignment
from precbisect.results.progress import WarningLine
from precbisect.samples import Samples
from precbisect.samples.load import held_out_of
from precbisect.targets import Target
from precbisect.trials.budget import Budget
from precbisect.trials.cache import WorkFolder, claim, digest
from precbisect.trials.choose import choose
from precbisect.trials.oracle import Oracle
from precbisect.trials.pool import Pool, result_of
from precbisect.trials.problem import Problem
from precbisect.trials.remote import Remote, connect
from precbisect.trials.serving import BackendSpec
from precbisect.trials.spare_jobs import jobs_for
from precbisect.version import __version__

_log = logging.getLogger("precbisect")
_EXECUTOR_JOBS = 2
# A missing module or driver shows at once. A builder that works takes far longer than this to start.
_QUICK_FAILURE_SECONDS = 0.2


@dataclass(frozen=True)
class RunOptions:
    """Where and how the work is done. None stands for the default."""

    backend: str = choice.AUTO
    limits: Limits | None = None
    plugins: Plugins | None = None
    workers: Workers | None = None
    work_dir: StrPath | None = None
    progress: Progress | None = None
    # With at most one host.
    trtexec: Trtexec | None = None
    # The words for a note that cannot wait for the result.
    wording: Callable[[Note], str] = repr
    # The kinds of edge sample to make, and the state that the user or a plan has named.
    edges: tuple[EdgeKind, ...] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    # Whether the work has use for several builders.
    is_search: bool = False

    @property
    def backend_name(self) -> str:
        name = choice.chosen_name(self.backend, has_trtexec=self.trtexec is not None)
        if self.trtexec and self.trtexec.hosts[1:]:
            raise OptionError("Several hosts were given, which only `find` takes. Give one.")
        return name

    @property
    def setup(self) -> Setup:
        trtexec = self.trtexec or Trtexec()
        return Setup(
            self.plugins or Plugins(),
            self.limits or Limits(),
            trtexec=trtexec.path,
            host=next(iter(trtexec.hosts), None),
            progress=self.progress,
        )


@contextmanager
def open_run(
    reference: Reference, samples: Samples, target: Target, build: BuildOptions, options: RunOptions
) -> Iterator["Run"]:
    with ExitStack() as stack:
        yield Run(stack.enter_context(closing(reference)), samples, target, build, options, stack)


class Run:
    """The chosen backend starts in the background, so the reference and the trace need not wait for it."""

    problem: Problem
    # Where trials are cheap. If the emulator cannot run the model, that is the engine too.
    emulator: Oracle

    def __init__(
        self,
        reference: Reference,
        samples: Samples,
        target: Target,
        build: BuildOptions,
        options: RunOptions,
        stack: ExitStack,
    ) -> None:
        def progress(message: str) -> None:
            _log.info("%s", message)
            if options.progress:
                options.progress(message)

        model, setup = reference.model, options.setup
        limits, plugins = setup.limits, setup.plugins
        devices = options.workers.devices if options.workers else ()
        gpu = offloading.Gpu(next(iter(devices), 0)) if offloading.is_available() else None
        self.interpreter = Interpreter(model, plugins.onnxruntime, memory_mib=limits.memory_mib, gpu=gpu)
        reference.use_gpu_of(self.interpreter)
        self.budget = Budget(limits, progress)
        # A host's plugins are on that host.
        libraries = [
            *map(str if setup.host else _library_hash, plugins.tensorrt),
            *map(_library_hash, plugins.onnxruntime),
        ]
        self._wording, self._spiller = options.wording, Spiller(limits)
        self._unparsed: tuple[Note, ...] = ()
        foreign = unparsed_nodes(model, plugins.tensorrt)
        if foreign and choice.capabilities_of(options.backend_name).targets_tensorrt:
            op_types = list(dict.fromkeys(node.op_type for node in foreign))
            self._unparsed = (note(Event.NOT_PARSED, nodes=[node.id for node in foreign], op_types=op_types),)
        self.announce(self._unparsed)
        path = Path(
            options.work_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="precbisect-"))
        )
        self._folder = WorkFolder(path, is_lasting=bool(options.work_dir))
        scratch = stack.enter_context(claim(path, progress))
        setup = replace(setup, scratch=scratch, progress=progress)
        emulating = self._start_backends(
            options, BackendSpec(Emulator, setup, options_for(model, build)), stack
        )

        # Cached measurements hold only against the reference that they were made with.
        key = digest(
            *(__version__, TYPING_RULES, model.identity.sha256, model.identity.plugin_ops, libraries),
            *(samples.digest, samples.profile, EMULATED.versions),
        )
        sample_set = SampleSet(count=len(samples.items), synthetic=samples.synthetic, sha256=samples.digest)
        problem = Problem(
            key, model, samples.items, samples.profile, target, (), sample_set, samples.held_out
        )
        progress(f"Running the FP32 reference on {counted(len(samples.items), 'sample')}")
        try:
            references = reference.run(samples.items, self._spiller, synthetic=samples.synthetic)
        except UnknownOperator:
            emulating, _ = result_of(self._choice)
            if not emulating.environment.on_engine:
                raise
            self.problem = _with_engine_reference(
                Oracle(problem, emulating, self._folder, self.budget), build
            )
        else:
            reruns = Reruns(model, plugins.onnxruntime, self.interpreter)
            self.problem = self._beyond_samples(
                replace(problem, reruns=reruns), reference, references, options
            )
        reference.close()
        self._overflowing = reference.overflowing_outputs
        self.emulator = Oracle(self.problem, emulating, self._folder, self.budget)

    def _beyond_samples(
        self, problem: Problem, reference: Reference, references: list[Tensors], options: RunOptions
    ) -> Problem:
        given = problem.samples
        target = replace(
            problem.target.knowing(given, references), spreads=spreads_of(self.interpreter, given, references)
        )
        state = (
            find_state(problem.model, given, references[0], options.state) if "state" in options.edges else {}
        )
        samples, edges = list(given), {}
        if options.edges:
            self.budget.progress("Making edge samples")
        # Never from those that a search holds out, so that `verify` makes the same edge samples as `find`.
        seen = sorted(set(range(len(given))).difference(held_out_of(len(given))))
        sources, results = [given[i] for i in seen], [references[i] for i in seen[:SIZED_SAMPLES]]
        maker = EdgeMaker(self.interpreter, reference.outputs, sources, results, problem.profile, state)
        for made in maker.make(options.edges) if options.edges else ():
            edges[len(samples)] = made.edge
            samples.append(self._spiller.keep(made.sample))
            references.append(self._spiller.keep(made.reference))
            del made
            free_idle_memory()
        return replace(
            problem,
            key=digest(problem.key, options.edges, state),
            samples=samples,
            target=target,
            references=references,
            edges=edges,
            edge_kinds=options.edges,
            state=state,
        )

    @cached_property
    def engine(self) -> Oracle:
        """Gives the verdict. On the emulator's backend, it is the emulator."""
        pool, _ = result_of(self._choice)
        if pool is self.emulator.runner.pool:
            return self.emulator
        return Oracle(self.problem, pool, self._folder, self.budget)

    @property
    def is_on_gpu(self) -> bool:
        return self.engine is not self.emulator

    def announce(self, notes: Iterable[Note]) -> None:
        for each in notes:
            self.budget.progress(WarningLine.of(self._wording(each)))

    @property
    def notes(self) -> tuple[Note, ...]:
        def has_values(array: Array) -> bool:
            return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)

        def is_zero(name: str) -> bool:
            return all(array.dtype.kind in "fb" and not array.any() for array in given(name))

        def given(name: str) -> Iterator[Array]:
            return (self.problem.references[index][name] for index in range(len(self.problem.given)))

        outputs = self.problem.model.graph.outputs
        empty = [name for name in outputs if not any(map(has_values, given(name)))]
        return (
            # An engine that was built shows that this TensorRT knows more ops than we thought.
            *(() if self.engine.environment.on_engine else self._unparsed),
            *self._choice.result()[1],
            *[note(Event.ENGINE_IS_REFERENCE)] * bool(self.problem.recordings),
            *(note(Event.EMPTY_REFERENCE, output=name) for name in empty),
            *(
                note(Event.ZERO_REFERENCE, output=name)
                for name in outputs
                if name not in empty and is_zero(name)
            ),
            *(
                note(Event.OUTPUT_OVERFLOWS, output=name, peak=peak)
                for name, peak in self._overflowing.items()
            ),
            *[note(Event.WIDENED, formats=weights_rounded_to(self.problem.model))]
            * was_widened(self.problem.model),
            *[note(Event.DEQUANTIZED)] * bool(self.problem.model.quantized_inputs),
        )

    def _start_backends(self, options: RunOptions, spec: BackendSpec, stack: ExitStack) -> Pool:
        """Begin choosing, and return where emulated trials run."""
        workers, setup = options.workers or Workers(), spec.setup
        openers = choice.openers(options.backend_name)
        jobs, remote = workers.jobs or len(workers.devices), None
        if workers.scheduler:
            remote = stack.enter_context(connect(workers.scheduler, workers.jobs))
        elif workers.executor:
            remote = Remote(workers.executor, jobs or _EXECUTOR_JOBS)
        may_add_jobs = options.is_search and not (remote or setup.host or workers.jobs or workers.devices)
        jobs = remote.jobs if remote else jobs or 1

        def pool_of(opener: Opener) -> Pool:
            adds = may_add_jobs and choice.capabilities(opener).builds_here
            count = jobs_for(self.interpreter.model, setup.limits, spec.options) if adds else jobs
            return Pool(replace(spec, opener=opener, devices=workers.devices), count, remote, are_spare=adds)

        # Local emulators share the rounded weights. Each has its share of the memory for kept tensors.
        local_jobs = 1 if remote else jobs
        share = replace(
            setup, limits=replace(setup.limits, memory_mib=max(1, setup.limits.memory_mib // local_jobs))
        )
        local = Pool(
            replace(spec, opener=partial(Emulator, interpreter=self.interpreter), setup=share), local_jobs
        )
        local.describe()
        # A backend that this run has open already is not opened twice.
        running: dict[Opener, Pool] = {} if remote else {spec.opener: local}
        pools = {label: running.get(opener) or pool_of(opener) for label, opener in openers.items()}
        chooser = futures.ThreadPoolExecutor(1)
        stack.callback(chooser.shutdown, wait=False)
        for pool in {local, *pools.values()}:
            stack.enter_context(closing(pool))
        self._choice = chooser.submit(choose, options.backend_name, pools, self.budget.progress)
        if futures.wait([self._choice], None if remote else _QUICK_FAILURE_SECONDS).done:
            chosen, _ = self._choice.result()
            if chosen.environment.route == "emulated":
                return chosen
        return local


def _with_engine_reference(engine: Oracle, options: BuildOptions) -> Problem:
    """The plugins' outputs are recorded too, so that the rest of the model can still be traced."""
    problem, model = engine.problem, engine.problem.model
    foreign = tuple(name for node in model.foreign_nodes() for name in node.outputs if name)
    results = engine.runner.collect(
        Assignment(model.pinnable, options=options, exposed=foreign), range(len(problem.samples))
    )
    references = [{name: result[name] for name in model.graph.outputs} for result in results]
    hashes = [hashlib.sha256(value.tobytes()).hexdigest() for each in references for value in each.values()]
    recordings = [{name: _as_declared(model, name, result[name]) for name in foreign} for result in results]
    target = problem.target.knowing(problem.samples, references)
    return replace(
        problem, key=digest(problem.key, hashes), target=target, references=references, recordings=recordings
    )


def _library_hash(path: StrPath) -> str:
    with reading("library", path):
        return sha256_of(Path(path))


def _as_declared(model: Model, name: str, value: Array) -> Array:
    declared = model.types.get(name)
    return (
        value.astype(helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)) if declared else value
    )
