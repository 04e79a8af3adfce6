"""Input signatures, and samples that fit them."""

import numpy as np

from precbisect.common.signature import TensorSpec
from precbisect.samples import load_samples


def spec(name, shape=None, dtype=np.float32, limit=None):
    return TensorSpec(name, np.dtype(dtype), shape, limit)


IMAGE = [spec("x", (1, 2, 3))]
TEXT = [spec("ids", ("batch", "seq"), np.int64, 100), spec("mask", ("batch", "seq"), np.int64)]
STACK = np.arange(24, dtype=np.float32).reshape(4, 1, 2, 3)
IDS = np.arange(12).reshape(3, 1, 4)
PAIRS = [{"ids": ids, "mask": ids % 2} for ids in IDS]


def same(source, expected, inputs, **shapes):
    return load_samples(source, inputs, **shapes).digest == load_samples(expected, inputs).digest
