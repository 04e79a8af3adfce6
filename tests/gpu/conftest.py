from contextlib import closing

import pytest

from precbisect import BuildOptions
from precbisect.backends import choice
from precbisect.backends.base import Setup
from precbisect.errors import BackendError


def working(name):
    reasons = []
    for opener in choice.openers(name).values():
        with closing(opener(Setup())) as backend:
            try:
                return backend.describe(BuildOptions())
            except BackendError as error:
                reasons.append(str(error))
    return pytest.skip(f"{name} does not work here: {'; '.join(reasons)}")


@pytest.fixture(scope="session")
def tensorrt():
    """The environment of a real TensorRT on a real GPU."""
    return working("tensorrt")


@pytest.fixture(scope="session")
def weak_tensorrt(tensorrt):
    if tensorrt.route != "constraints":
        pytest.skip("this TensorRT has no per-layer precision constraints")
    return tensorrt


@pytest.fixture(scope="session")
def cuda_provider():
    return working("onnxruntime")
