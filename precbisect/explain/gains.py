"""The figures of each variant, and what the cures bought. A comparison never leaves one runtime."""

from collections.abc import Iterator
from dataclasses import replace

from precbisect.results.records import Figures, Gain, TrialRecord
from precbisect.search.outcome import Measured, Outcome


def figures_of(outcome: Outcome) -> dict[str, Figures]:
    """The errors that the search measured on its way: on the engine where it did, else emulated."""
    return {
        name: found
        for measured in filter(None, (outcome.strict, outcome.engine))
        for name, found in _measured(outcome, measured).items()
        if name != "authored" and not (name == "fp32" and found.emulated)
    }


def gains_of(outcome: Outcome, shares: tuple[float, float]) -> Iterator[Gain]:
    """`shares` are those of the work in FP16 with pins alone, and with the rewrites."""
    candidate = outcome.state.candidate
    places = [_measured(outcome, each) for each in (outcome.engine, outcome.strict) if each]

    def between(cures: str, before: str, after: str) -> list[Gain]:
        return [Gain(cures, at[before], at[after]) for at in places if before in at and after in at][:1]

    if candidate.findings:
        yield from between(
            "FP32 nodes, with no rewrites" if candidate.rewrites else "FP32 nodes", "fp16", "authored"
        )
    if candidate.assignment.quantization:
        # The other figures would mix what the cures bought with what INT8 cost.
        return
    if candidate.rewrites:
        moved = shares if shares[0] != shares[1] else None
        for gain in between("Adding the rewrites", "authored", "mixed"):
            # A precaution, or a cure for a builder's fault, changes nothing that the emulator sees.
            if moved or gain.before != gain.after:
                yield replace(gain, fp16_shares=moved)
    proof = _first_proof(outcome)
    if proof and proof.outcome == "missed" and proof.error is not None and outcome.met:
        before = Figures(
            proof.error, False, tightest=proof.tightest, met=False, tightest_is_error=proof.tightest_is_error
        )
        yield Gain("Cures added after an engine missed", before, places[0]["mixed"])


def _first_proof(outcome: Outcome) -> TrialRecord | None:
    """The first engine trial measures what the emulator chose, if the emulator chose anything."""
    if outcome.strict is None:
        return None
    return next((each for each in outcome.trials if each.backend == outcome.engine.environment.backend), None)


def _measured(outcome: Outcome, measured: Measured) -> dict[str, Figures]:
    emulated = measured.environment.route == "emulated"
    return {
        name: Figures(
            found.error,
            emulated,
            None if emulated else outcome.latencies[name],
            found.tightest,
            found.terms,
            found.met,
            found.tightest_is_error,
        )
        for name, found in measured.verdicts.items()
    }
