"""What a search returns, and the files that it can write."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from precbisect.api.build import build_unproved
from precbisect.api.mixed import save_mixed_onnx
from precbisect.backends.base import Variant
from precbisect.common.files import StrPath, copy_file, protect, staged, write_file
from precbisect.common.options import Plugins
from precbisect.cures.candidate import Candidate
from precbisect.errors import OptionError
from precbisect.explain.verdict import mixed_verdict
from precbisect.graph.model import Model
from precbisect.graph.writing import write_model
from precbisect.precision.typed_graph import source_graph
from precbisect.report import render_fragment, render_page, summary_text
from precbisect.results.records import SearchResult
from precbisect.search.outcome import Outcome
from precbisect.trials.run import RunOptions
from precbisect.trials.tasks import variant_of


@dataclass(frozen=True)
class Deliverables:
    authored: Model
    candidate: Candidate
    variant: Variant
    # The very engine that was measured.
    engine: Path | None
    plugins: Plugins | None

    @property
    def model(self) -> Model:
        return self.candidate.assignment.model(self.authored)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(SearchResult):
    """What a search found. Every `save_` method writes its file whole or not at all."""

    _deliverables: Deliverables = field(repr=False)
    _by_host: Mapping[str, Deliverables] = field(default_factory=dict)

    @property
    def hosts(self) -> tuple[str, ...]:
        """After a search on several hosts, those that each have a proved engine."""
        return tuple(self._by_host)

    def save_onnx(self, path: StrPath) -> None:
        """Write the model with the plan spelled out in Casts. Weights over 1 GiB go to `<path>.data`."""
        made = self._deliverables
        protect(made.model.files, [path])
        save_mixed_onnx(made.model, made.variant.typing, mixed_verdict(made.model, self.plan), path)

    def save_source(self, path: StrPath) -> None:
        """Write the FP32 model that the plan is for, as it was exported from a PyTorch module."""
        protect(self._deliverables.authored.files, [path])
        with staged(path) as draft:
            write_model(*source_graph(self._deliverables.authored), draft)

    def save_engine(self, path: StrPath, *, host: str | None = None) -> None:
        """Write the engine that was proved. If none was, build one and warn that it has not been run."""
        if (host or self.hosts) and host not in self.hosts:
            raise OptionError(
                f"The host is {host!r}, and there are engines for {list(self.hosts)}. Name one of them."
            )
        made = self._by_host[host] if host else self._deliverables
        protect(made.model.files, [path])
        if made.engine is None:
            build_unproved(
                made.authored, made.candidate, made.variant, RunOptions(plugins=made.plugins), path
            )
        else:
            copy_file(made.engine, path)

    def save_report(self, path: StrPath) -> None:
        """Write the report: one HTML file that opens offline."""
        protect(self._deliverables.model.files, [path])
        write_file(path, render_page(self))

    def __repr__(self) -> str:
        return summary_text(self)

    def _repr_html_(self) -> str:
        return render_fragment(self)


def deliver(explained: SearchResult, outcome: Outcome, plugins: Plugins | None) -> Result:
    """The work folder may go with the run, so the result has a copy of the engine for as long as it lives."""
    engine = outcome.engine_file and Path(tempfile.mkdtemp(prefix="precbisect-"), "model.engine")
    made = Deliverables(
        outcome.problem.model,
        outcome.state.candidate,
        variant_of(outcome.problem, outcome.state.assignment),
        engine,
        plugins,
    )
    if engine and outcome.engine_file:
        weakref.finalize(made, shutil.rmtree, engine.parent, ignore_errors=True)
        copy_file(outcome.engine_file, engine)
    return Result(**vars(explained), _deliverables=made)
