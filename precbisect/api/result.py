"""What a search returns, and the files that it can write."""

from dataclasses import dataclass, field

from onnx import helper

from precbisect.api.build import build_unproved
from precbisect.backends.base import Variant
from precbisect.files import StrPath, staged, write_file
from precbisect.findings import Findings
from precbisect.graph.model import Model
from precbisect.graph.rewrite import typed_graph
from precbisect.graph.writing import write_model
from precbisect.options import Plugins
from precbisect.report import render_fragment, render_page, summary_text


@dataclass(frozen=True)
class Deliverables:
    model: Model
    variant: Variant
    # The very engine that was measured.
    engine: bytes | None
    onnx_verdict: str
    plugins: Plugins | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(Findings):
    """The findings of a search. Every `save_` method writes its file whole or not at all."""

    _deliverables: Deliverables = field(repr=False)

    def save_onnx(self, path: StrPath) -> None:
        """Write the model with the plan spelled out in Casts. Weights over 1 GiB go to `<path>.data`."""
        made = self._deliverables
        proto, weights = typed_graph(made.model, made.variant.typing)
        entries = {entry.key: entry.value for entry in proto.metadata_props}
        helper.set_model_props(proto, entries | {"precbisect.verdict": f"This model {made.onnx_verdict}."})
        with staged(path) as draft:
            write_model(proto, weights, draft)

    def save_engine(self, path: StrPath) -> None:
        """Write the engine that was proved. If none was, build one and warn that it has not been run."""
        made = self._deliverables
        if made.engine is None:
            build_unproved(made.model, made.variant, made.plugins, path)
        else:
            write_file(path, made.engine)

    def save_report(self, path: StrPath) -> None:
        """Write the report: one HTML file that opens offline."""
        write_file(path, render_page(self))

    def __repr__(self) -> str:
        return summary_text(self)

    def _repr_html_(self) -> str:
        return render_fragment(self)
