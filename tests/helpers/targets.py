"""Judging made-up outputs against a target."""

import numpy as np

from precbisect.targets import parse_target
from tests.helpers.samples import spec


def f32(*values):
    return np.array(values, np.float32)


def judge(target, *pairs):
    """Each pair is one sample's reference and outputs: two dicts, or two arrays for the output 'y'."""
    pairs = [[side if isinstance(side, dict) else {"y": side} for side in pair] for pair in pairs]
    parsed = parse_target(target, [spec(name, dtype=array.dtype) for name, array in pairs[0][0].items()])
    measurements = [parsed.measure(*pair, index) for index, pair in enumerate(pairs)]
    assert all(map(parsed.can_judge, measurements))
    verdict = parsed.judge(measurements)
    assert verdict.met == (verdict.ratio <= 1)
    return verdict
