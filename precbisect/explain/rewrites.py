"""A candidate's rewrites as a plan records them, and as people read them."""

import json
from typing import NamedTuple

from precbisect.common.spelling import counted
from precbisect.cures.barrier import Barrier
from precbisect.cures.base import Rewrite
from precbisect.cures.candidate import Candidate
from precbisect.cures.centre_keys import CentreKeys
from precbisect.cures.clamp_masks import ClampMasks
from precbisect.cures.fold_constants import FoldConstants
from precbisect.cures.fuse_norms import FuseNorms
from precbisect.cures.rescale import Rescale
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.cures.unfuse_norms import UnfuseNorms
from precbisect.diagnose.findings import Fault
from precbisect.explain.reasons import FIXED_REASONS, reason
from precbisect.explain.remedies import remedy_for_fault
from precbisect.graph.model import Model
from precbisect.plan.schema import RewriteRecord
from precbisect.precision.typing_rules import decide
from precbisect.results.records import AppliedRewrite

_BARRIERS = {
    "inline": "with an op that changes no value",
    "slice": "by making one column of each result an output",
    "output": "by making the results outputs",
}


class _Wording(NamedTuple):
    sentence: str
    # What it does to each node.
    nodes: dict[str, str]


def records_of(model: Model, candidate: Candidate) -> tuple[RewriteRecord, ...]:
    """A plan lists the movers beside its pins too, so each rewrite also takes those that it frees."""
    assignment = candidate.assignment
    freed = candidate.authored.typing(model).pinned - assignment.pins
    freed -= assignment.typing(model).pinned - model.pinnable
    last = [each for each in candidate.rewrites if each.replaces][-1:]
    records = []
    for each in candidate.rewrites:
        replaced = (
            freed
            if each in last
            else freed
            & decide(
                model, each.replaces & model.nodes.keys(), (), assignment.typing_rules, assignment.low_format
            ).pinned
        )
        freed -= replaced
        record = RewriteRecord(
            kind=each.kind,
            parameters=json.loads(json.dumps(each.parameters)),
            reason=each.finding.reason or _reason(model, each),
            replaces=tuple(node.id for node in model.in_order(replaced)),
            fallback=tuple(node.id for node in model.in_order(each.fallback)),
        )
        records.append(record)
    return tuple(records)


def in_words(model: Model, rewrite: Rewrite, record: RewriteRecord) -> AppliedRewrite:
    sentence, nodes = _wording(rewrite)
    return AppliedRewrite(
        kind=rewrite.kind,
        participle=rewrite.participle,
        description=sentence,
        cures_culprits=bool(record.replaces),
        remedy=remedy_for_fault(rewrite.guards_against),
        fault=reason(model, rewrite.finding) if rewrite.finding.fault is Fault.BUILDER else "",
        nodes=tuple(nodes.items()),
    )


def _reason(model: Model, rewrite: Rewrite) -> str:
    finding, sentence = rewrite.finding, _wording(rewrite).sentence
    if finding.fault in FIXED_REASONS or finding.node not in model.nodes:
        return sentence
    return f"{sentence} {reason(model, finding)}"


def _wording(rewrite: Rewrite) -> _Wording:
    def alike(names: tuple[str, ...], noun: str, sentence: str) -> _Wording:
        return _Wording(sentence.format(counted(len(names), noun)), dict.fromkeys(names, rewrite.participle))

    match rewrite:
        case Rescale():
            return _rescaled(dict(rewrite.exponents))
        case CentreKeys():
            return alike(rewrite.products, "attention block", _centred(rewrite))
        case ClampMasks():
            sentence = "Made the attention mask fit FP16 before {}, so a fully masked row cannot give NaN."
            return alike(rewrite.softmaxes, "Softmax node", sentence)
        case FuseNorms():
            sentence = "Made one LayerNormalization node of each split-up LayerNorm ({} in all)."
            return alike(rewrite.norms, "norm", sentence)
        case UnfuseNorms():
            return alike(rewrite.norms, "fused norm", "Split up {} again, to run in FP16.")
        case FoldConstants():
            sentence = "Precomputed {}, which the builder might otherwise work out in FP16."
            return alike(rewrite.nodes, "constant tensor", sentence)
        case SmoothChannels():
            products = tuple(name for names, _ in rewrite.exponents for name in names)
            sentence = (
                "Scaled down the largest input channels of {} for INT8, and scaled the weights up to match."
            )
            return alike(products, "layer", sentence)
        case Barrier():
            sentence = f"Kept the builder from fusing across {{}}, {_BARRIERS[rewrite.form]}."
            return alike(rewrite.nodes, "node", sentence)
    raise NotImplementedError(f"There are no words for the rewrite '{rewrite.kind}'.")


def _centred(rewrite: CentreKeys) -> str:
    by_first = set(rewrite.products).difference(rewrite.by_mean, rewrite.by_last)
    kinds = {"first": by_first, "mean": rewrite.by_mean, "last": rewrite.by_last}
    key = " or the ".join(kind for kind, products in kinds.items() if products)
    sound = len(set(rewrite.products) - rewrite.replaces) if rewrite.replaces else 0
    return (
        f"Subtracted the {key} key from all keys in {{}}{f' ({sound} as a precaution)' * bool(sound)}. The "
        "scores shrink, and Softmax gives the same result."
    )


def _rescaled(exponents: dict[str, int]) -> _Wording:
    """A norm's reciprocal grows as its input shrinks, so some exponents are negative."""
    down = sorted(2**k for k in exponents.values() if k > 0)
    up = sum(k < 0 for k in exponents.values())
    factor = f" by {down[0]:,}{' or more' * (down[-1] > down[0])}" if down else ""
    others = f", and scaled {up:,} up to match" if up else ""
    return _Wording(
        f"Divided the results of {counted(len(down), 'node')}{factor} to fit FP16{others}. Later nodes undo "
        "the scaling.",
        {
            name: f"{'divided' if k > 0 else 'multiplied'} by {2 ** abs(k):,}"
            for name, k in exponents.items()
            if k
        },
    )
