"""Searching and verifying on the emulator, and reading a result."""

from precbisect import find_culprit_layers, verify_plan
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide


def find(model, samples=None, **options):
    return find_culprit_layers(model, samples, backend="emulator", **options)


def surveyed(source, sample):
    model = load_model(source)
    return collect_stats(TensorStats(Interpreter(model)), [sample], decide(model, ()), lambda _: None)


def search(model, sample, **options):
    """`find`, for a model whose target must be met."""
    result = find(model, sample, **options)
    assert result.target_met
    return result


def kinds(result):
    return [rewrite.kind for rewrite in result.plan.rewrites]


def in_fp32(result):
    """The ops of the authored nodes that compute in FP32 in the delivered graph."""
    made = result._deliverables
    high = made.model.pinnable - made.variant.typing.low_nodes
    return {name: made.model.nodes[name].op_type for name in high if "__" not in name}


def holds(model, plan, sample, **options):
    return verify_plan(model, plan, sample, backend="emulator", **options).target_met
