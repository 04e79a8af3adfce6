"""What a run is about. Nothing in it changes once the FP32 reference is known."""

from collections.abc import Sequence
from dataclasses import dataclass

from precbisect.graph.model import Model
from precbisect.plan import SampleSet
from precbisect.signature import Profile, Tensors
from precbisect.targets import Measurement, Target


@dataclass(frozen=True, eq=False)
class Problem:
    # The same for any two problems whose measurements are interchangeable.
    key: str
    model: Model
    samples: Sequence[Tensors]
    profile: Profile
    target: Target
    references: Sequence[Tensors]
    sample_set: SampleSet | None = None
    # The samples that the search does not see, so that they can test its result.
    held_out: tuple[int, ...] = ()
    # For each sample, the outputs of plugins that only an engine can run.
    recordings: Sequence[Tensors] = ()

    def feed(self, index: int) -> Tensors:
        """A sample as the emulator needs it."""
        return {**self.samples[index], **self.recordings[index]} if self.recordings else self.samples[index]

    def measure(self, outputs: Tensors, index: int) -> Measurement:
        """Tensors that are marked for a trace are no outputs of the model, so no metric sees them."""
        reference = self.references[index]
        return self.target.measure(reference, {n: t for n, t in outputs.items() if n in reference}, index)
