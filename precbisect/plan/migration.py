"""Filling in the keys that earlier plans lack. The tables say what was released, and never change."""

from typing import Any

# Formats 1 and 2 recorded these faults only as the opening of a culprit's reason.
_FAULT_BY_OPENING = {
    "The search ended before it could try without this pin.": "not_tried",
    "The engine needs this pin. Its error also vanishes when a tensor beside this node": "fusion",
    "Part of a split-up norm. The engine missed the target until such norms were pinned": "split_norm",
    "Its mask becomes infinite in FP16, so an input that masks a whole row would give NaN.": "masked_row",
    "No sample ran this body of": "unreached_branch",
}
# Their proofs told what a backend can do only by its name.
WITHOUT_ENGINES = ("emulator", "onnxruntime")
_WITHOUT_STATE = ("trtexec",)


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """A document of format 1 or 2 as format 3. Other new keys have defaults that give the old meaning.

    Whatever is malformed is left as it is, for validation to name.
    """
    if isinstance(culprits := document.get("fp32_nodes"), list):
        document = {**document, "fp32_nodes": list(map(_with_fault, culprits))}
    return {**document, "format_version": 3}


def with_capabilities(proof: Any) -> Any:
    """For a proof of any format, so that one without these keys cannot pass for an emulated one."""
    if not isinstance(proof, dict):
        return proof
    name = proof.get("backend")
    return {"on_engine": name not in WITHOUT_ENGINES, "feeds_state_back": name not in _WITHOUT_STATE, **proof}


def _with_fault(culprit: Any) -> Any:
    if not (isinstance(culprit, dict) and isinstance(reason := culprit.get("reason"), str)):
        return culprit
    faults = (fault for opening, fault in _FAULT_BY_OPENING.items() if reason.startswith(opening))
    return {"fault": next(faults, None), **culprit}
