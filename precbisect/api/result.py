"""What a search returns, and the files that it can write."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path

from precbisect.api.build import build_unproved
from precbisect.api.mixed import save_mixed_onnx
from precbisect.backends.base import Variant
from precbisect.explain.verdict import mixed_verdict
from precbisect.files import StrPath, copy_file, protect, write_file
from precbisect.graph.model import Model
from precbisect.options import Plugins
from precbisect.report import render_fragment, render_page, summary_text
from precbisect.results import SearchResult
from precbisect.search.stages import Outcome
from precbisect.trials.tasks import variant_of


@dataclass(frozen=True)
class Deliverables:
    model: Model
    variant: Variant
    # The very engine that was measured.
    engine: Path | None
    plugins: Plugins | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(SearchResult):
    """What a search found. Every `save_` method writes its file whole or not at all."""

    _deliverables: Deliverables = field(repr=False)

    def save_onnx(self, path: StrPath) -> None:
        """Write the model with the plan spelled out in Casts. Weights over 1 GiB go to `<path>.data`."""
        made = self._deliverables
        protect(made.model.files, [path])
        save_mixed_onnx(made.model, made.variant.typing, mixed_verdict(made.model, self.plan), path)

    def save_engine(self, path: StrPath) -> None:
        """Write the engine that was proved. If none was, build one and warn that it has not been run."""
        made = self._deliverables
        protect(made.model.files, [path])
        if made.engine is None:
            build_unproved(made.model, made.variant, made.plugins, path)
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
        outcome.state.mix.model(outcome.problem.model),
        variant_of(outcome.problem, outcome.state.mix),
        engine,
        plugins,
    )
    if engine and outcome.engine_file:
        weakref.finalize(made, shutil.rmtree, engine.parent, ignore_errors=True)
        copy_file(outcome.engine_file, engine)
    return Result(**vars(explained), _deliverables=made)
