"""Subtract one key from all, before the scores are made.

That takes one number off each row of scores, which Softmax ignores. It happens at the product itself, so
heads, rotary embeddings and a cache of keys are left as they are.

The first key costs next to nothing, since a builder fuses the subtraction. Where the model appends to a
cache, it is the last key instead, since a cache's masked slots may hold leftovers. The mean key needs a
reduction in FP32, so it is for where that one key is unlike the rest, or where all keys come from outside.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.measures import NOTABLE_ERROR
from precbisect.diagnose.score_offsets import softmax_cancels_row_offset, worth_centring
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import SLICE_OPSET, Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.opsets import at_opset
from precbisect.graph.patterns.attention import (
    Attention,
    appends_own_keys,
    attentions,
    keys_of,
    may_hide_leftovers,
    path_from_cache,
)
from precbisect.graph.schemas import Kind


@dataclass(frozen=True, kw_only=True)
class CentreKeys(Rewrite):
    kind = "centre_keys"
    participle = "centred"

    # The products that make the scores.
    products: tuple[str, ...]
    # Of these, by_mean subtract the mean key, by_last the last key, and the others the first.
    by_mean: tuple[str, ...]
    by_last: tuple[str, ...] = ()

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        def pins_of(attention: Attention) -> set[str]:
            return {
                n.id
                for n in attention.path
                if n.id in findings and findings[n.id].fault is not Fault.CONSTANT
            }

        # The statistics know only the authored values, and a raised opset may have renamed these.
        live = (attention for attention in attentions(stats.model) if attention.softmax.id in model.live)
        exact = [attention for attention in live if softmax_cancels_row_offset(stats.model, stats, attention)]
        can_slice = model.opset >= SLICE_OPSET
        appended = {
            a.scores.id for a in exact if can_slice and appends_own_keys(stats.model, a, stats.shapes)
        }
        masked = {a.scores.id for a in exact if may_hide_leftovers(stats.model, a)}
        exact = [attention for attention in exact if attention.scores.id not in masked - appended]
        if not any(map(pins_of, exact)):
            return
        # Once one block needs it, so may the others that passed only narrowly.
        coarse = [a for a in exact if pins_of(a) or stats.resolution.get(a.softmax.id, 0.0) > NOTABLE_ERROR]
        one_key_suffices = worth_centring(
            stats, {a.scores.id: -1 if a.scores.id in appended else 0 for a in coarse}
        )
        by_last = {name for name in appended if one_key_suffices.get(name)}
        chosen = [a for a in coarse if a.scores.id in by_last | (one_key_suffices.keys() - masked)]

        def takes_mean(product: Node) -> bool:
            takes_first = can_slice and one_key_suffices[product.id] and _key_producers(stats.model, product)
            return not (takes_first or product.id in by_last)

        replaces = frozenset[str]().union(*map(pins_of, chosen))
        if finding := first_finding(stats.model, findings, replaces):
            yield cls(
                products=tuple(a.scores.id for a in chosen),
                by_mean=tuple(a.scores.id for a in chosen if takes_mean(a.scores)),
                by_last=tuple(a.scores.id for a in chosen if a.scores.id in by_last),
                finding=finding,
                replaces=replaces,
            )

    def apply(self, model: Model) -> Model:
        for key, names in (("by_mean", self.by_mean), ("by_last", self.by_last)):
            if stray := set(names).difference(self.products):
                raise RewriteNotApplicable(f"'{min(stray)}' is in {key}, but is none of the products")
        if both := set(self.by_mean).intersection(self.by_last):
            raise RewriteNotApplicable(f"'{min(both)}' is in both by_mean and by_last")
        model = at_opset(model, SLICE_OPSET) if set(self.products).difference(self.by_mean) else model
        editor = Editor(model)
        for node in (find_node(model, name, "MatMul", "Einsum") for name in self.products):
            if node.id in self.by_last:
                _centre_cache(editor, node)
                continue
            if (place := keys_of(node)) is None:
                raise RewriteNotApplicable(f"'{node.id}' has no one input that holds the keys")
            slot, axis = place
            keys = node.inputs[slot]
            if node.id in self.by_mean:
                # The keys still have their common part here, and a sum of many would overflow.
                pinned_with = None
                centre = editor.add("ReduceMean", [keys], node, "mean_key", pinned_with=None, axes=[axis])
            else:
                # Keys that are made in FP32 must lose their common part before they are rounded.
                pinned_with = [node, *producers] if (producers := _key_producers(model, node)) else None
                centre = editor.slice_one(keys, axis, node, "first_key")
            centred = editor.add("Sub", [keys, centre], node, "centre", pinned_with=pinned_with)
            editor.set_input(node, slot, centred)
        return editor.finish()


def _centre_cache(editor: Editor, product: Node) -> None:
    """Each part is centred before they are joined, so that no FP32 value has to be moved."""
    if not (path := path_from_cache(editor.model, product)):
        raise RewriteNotApplicable(f"the keys of '{product.id}' are not appended to a cache")
    concat, reader = path[:2]
    *cached, new = concat.inputs
    axis = concat.attribute("axis")
    producers = _computing_nodes(editor.model, new)
    last = editor.slice_one(new, axis, product, "last_key", index=-1)
    # With no new token there is no last key, and this sum of none gives zeros.
    centre = editor.add("ReduceSum", [last], product, "key_or_zero", pinned_with=producers, axes=[axis])
    # The cache comes from outside, and so was never rounded.
    parts = [editor.add("Sub", [keys, centre], product, "centre_cache", pinned_with=None) for keys in cached]
    parts.append(editor.add("Sub", [new, centre], product, "centre", pinned_with=[product, *producers]))
    joined = editor.add("Concat", parts, product, "centred_keys", axis=axis)
    editor.set_input(reader, reader.inputs.index(concat.outputs[0]), joined)


def _key_producers(model: Model, product: Node) -> list[Node]:
    return _computing_nodes(model, product.inputs[place[0]]) if (place := keys_of(product)) else []


def _computing_nodes(model: Model, keys: str) -> list[Node]:
    """The nodes that compute the keys, past those that move them. Empty if some come from outside."""
    values, producers = [keys], []
    for value in values:
        if (node := model.producer.get(value)) is None:
            return []
        if node.kind is Kind.MOVE:
            values += [name for name in node.inputs if name in model.floats and name not in values]
        else:
            producers.append(node)
    return producers
