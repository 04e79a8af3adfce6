"""The noise that stands for FP32 sums in another order."""

import numpy as np
import pytest

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.diagnose.stability import disturbed_outputs, other_sums
from precbisect.graph.load import load_model
from tests.helpers.graphs import Builder


def plain_and_disturbed(value, weight):
    g = Builder()
    product = g.op("MatMul", "product", g.input("x", list(value.shape)), weight)
    interpreter = Interpreter(load_model(g.model(product)), ())
    runs = (disturbed_outputs(interpreter, {"x": value}, each) for each in (lambda *_: None, other_sums))
    return [run[product] for run in runs]


def test_every_row_and_column_of_a_large_product_gets_noise_of_its_own():
    plain, disturbed = plain_and_disturbed(np.full((512, 1), 1.5, np.float32), np.ones((1, 512), np.float32))
    noise = (disturbed.astype(np.float64) - plain) / plain
    assert disturbed.dtype == np.float32
    assert noise.std() == pytest.approx(2e-7, rel=0.05)
    assert len(np.unique(noise, axis=0)) == len(np.unique(noise.T, axis=0)) == 512


@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((0,), (3,)), ((5,), (3,))])
def test_sums_of_whole_numbers_stay_exact_in_any_shape(rows, columns):
    _, disturbed = plain_and_disturbed(np.ones((*rows, 4), np.float32), np.ones((4, *columns), np.float32))
    np.testing.assert_array_equal(disturbed, np.full(rows + columns, 4, np.float32), strict=True)
