"""The figures of each variant, and what the cures bought. A comparison never leaves one runtime."""

from collections.abc import Iterator
from dataclasses import replace

from precbisect.results.records import Figures, Gain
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
        yield from between("Pins alone" if candidate.rewrites else "Pins", "fp16", "authored")
    if candidate.rewrites:
        moved = shares if shares[0] != shares[1] else None
        for gain in between("Rewrites", "authored", "mixed"):
            # A precaution, or a cure for a builder's fault, changes nothing that the emulator sees.
            if moved or gain.before != gain.after:
                yield replace(gain, fp16_shares=moved)
    final = places[0]["mixed"]
    proofs = (trial for trial in outcome.trials if trial.purpose == "proof" and trial.backend != "emulator")
    missed = next((trial for trial in proofs if trial.outcome == "missed"), None)
    if missed and missed.error is not None and outcome.met and not final.emulated:
        before = Figures(missed.error, emulated=False, tightest=missed.tightest, met=False)
        yield Gain("Cures added after an engine missed", before, final)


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
        )
        for name, found in measured.verdicts.items()
    }
