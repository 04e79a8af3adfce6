"""Making, stripping and comparing plans."""

import json

from precbisect import Plan
from precbisect.graph.load import load_model
from precbisect.plan.schema import Culprit


def plan_for(model, *pins, **fields):
    nodes = [Culprit(name=name) for name in pins]
    return Plan(format_version=1, model=load_model(model).identity, fp32_nodes=nodes, **fields)


def strict(text):
    def refuse(name):
        raise AssertionError(f"bare {name}")

    return json.loads(text, parse_constant=refuse)


def assert_within(stored, loaded):
    """Later versions may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_within(value, loaded[key])
    elif isinstance(stored, list):
        for pair in zip(stored, loaded, strict=True):
            assert_within(*pair)
    else:
        assert stored == loaded


def without_cures(plan):
    return plan.model_copy(update={"fp32_nodes": (), "rewrites": ()})


def without_rewrites(plan):
    return plan.model_copy(update={"rewrites": ()})


def essence(plan):
    """All but what differs between builds, or between a first run and a resumed one."""
    return plan.model_dump(
        mode="json", exclude={"engine_builds": True, "proofs": {"__all__": {"engine_sha256"}}}
    )
