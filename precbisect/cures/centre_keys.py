"""Subtract one key from all, before the scores are made.

That takes one number off each row of scores, which Softmax ignores. It happens at the product itself, so
heads, rotary embeddings and a cache of keys are left as they are.

The first key costs next to nothing, since a builder fuses the subtraction. Where the model appends to a
cache, it is the last key instead, since a cache's masked slots may hold leftovers. The mean key needs a
reduction in FP32, so it is for where that one key is unlike the rest, or where all keys come from outside.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.measures import HEADROOM, NEAR_FP16_MAX, NOTABLE_ERROR
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import SLICE_OPSET, Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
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
from precbisect.targets.distance import MASK_MAGNITUDE

# Centring must leave the scores at most this share of their size, which wins back a bit or more.
_LARGEST_SHARE_LEFT = 0.5
# The first key may leave them this much larger than the mean key does. Any ordinary key gives about 1.4.
_LARGEST_RATIO_TO_MEAN = 4
_KEEP_SHIFTS = ("Add", "Sub", "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Softmax")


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
        exact = [
            attention for attention in live if _softmax_cancels_row_offset(stats.model, stats, attention)
        ]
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
        one_key_suffices = _worth_centring(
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

    def describe(self) -> str:
        blocks = counted(len(self.products), "attention block")
        by_first = set(self.products).difference(self.by_mean, self.by_last)
        kinds = {"first": by_first, "mean": self.by_mean, "last": self.by_last}
        key = " or the ".join(kind for kind, products in kinds.items() if products)
        return f"Subtracts the {key} key in {blocks}, which Softmax ignores."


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


def _softmax_cancels_row_offset(model: Model, stats: TensorStats, attention: Attention) -> bool:
    """Whether a number that is added to a row of scores reaches only the Softmax, and as one number."""
    scores, softmax = attention.scores, attention.softmax
    shape = stats.shapes.get(softmax.outputs[0])
    axis = softmax.attribute("axis", -1 if model.opset >= 13 else 1)
    place = keys_of(scores)
    # With one key, a factor for each key looks like one for the row.
    if not (shape and place) or axis % len(shape) != len(shape) - 1 or shape[-1] < 2:
        return False
    if len(stats.shapes.get(scores.inputs[place[0]], ())) < 2:
        return False
    for before, node in pairwise(attention.path):
        value = before.outputs[0]
        readers = [reader for reader in model.consumers[value] if not reader.has(Trait.MEASURES)]
        is_private = readers == [node] and node.inputs.count(value) == 1 and value not in model.boundary
        if not (
            is_private
            and stats.shapes.get(value, shape)[-1:] == shape[-1:]
            and _keeps_shift(model, stats, node, value)
        ):
            return False
    return True


def _keeps_shift(model: Model, stats: TensorStats, node: Node, scores: str) -> bool:
    others = [name for name in node.inputs if name != scores and name in model.floats]
    if node.op_type in ("Mul", "Div"):
        is_factor = node.op_type == "Mul" or node.inputs[0] == scores
        return is_factor and all(stats.shapes.get(name, (0,))[-1:] in ((), (1,)) for name in others)
    if node.op_type in ("Where", "Max"):
        # What takes a score's place must be a mask, which no shift brings back into play.
        size = stats.peak.get(scores, 0.0)
        size = stats.fitting_peak.get(scores, 0.0) if size >= MASK_MAGNITUDE else size
        floor = -max(FP16.largest, HEADROOM * size)
        return all((fill := model.constant(name)) is not None and (fill < floor).all() for name in others)
    return node.op_type in _KEEP_SHIFTS


def _worth_centring(stats: TensorStats, products: Mapping[str, int]) -> dict[str, bool]:
    """Those whose scores the mean key makes small enough, each with whether the key at its index does too."""
    # In a loop, the worst trip counts.
    peaks: dict[str, Array] = {}
    atypical: set[str] = set()
    for step in stats.interpreter.steps(stats.compared[0], None):
        if (name := step.node.id) in products and (scores := step.outputs[0]).size:
            by_mean = np.abs(scores - scores.mean(-1, keepdims=True))
            by_one_key = np.abs(scores - scores[..., products[name], None])
            peaks[name] = np.maximum(
                peaks.get(name, 0), [np.abs(scores).max(), by_mean.max(), by_one_key.max()]
            )
            if by_one_key.mean() > _LARGEST_RATIO_TO_MEAN * by_mean.mean():
                atypical.add(name)
    return {
        name: bool(with_one_key < limit) and name not in atypical
        for name, (before, with_mean, with_one_key) in peaks.items()
        if with_mean < (limit := min(_LARGEST_SHARE_LEFT * before, NEAR_FP16_MAX))
    }
