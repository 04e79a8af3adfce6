"""Which pins to try a slow engine without, in what order. Each try costs a build."""

from precbisect.graph.formats import LARGEST
from precbisect.search.context import Context
from precbisect.search.costs import dear_nodes, pin_costs, repeats
from precbisect.trace.ranges import find_hazards
from precbisect.trials.tasks import Candidate

_REDUCED_HEADROOM = 2


def ways_to_lighten(context: Context, candidate: Candidate, fp16_passes: bool) -> list[frozenset[str]]:
    """Headroom goes first, in steps, so that the values nearest the limit keep theirs the longest.

    The steps cut across repeated blocks: FP32 along a residual stream is only cheap once all of it is gone.
    """
    model, survey = context.model, context.survey
    droppable, dear = candidate.pins - context.start.pins, dear_nodes(model)
    range_pins = droppable & find_hazards(model, survey).nodes
    peaks = {name: survey.peak_at(model.nodes[name]) for name in range_pins}
    headroom = frozenset(name for name, peak in peaks.items() if peak <= LARGEST)
    roomy = frozenset(name for name in headroom if peaks[name] <= LARGEST / _REDUCED_HEADROOM)
    if not fp16_passes:
        # A fused kernel may hide an overflow in its accumulator. Elsewhere the trace is to be believed.
        droppable -= range_pins - headroom - dear
    return [headroom & dear, roomy, headroom, *repeats(model, droppable, pin_costs(model, survey))]
