"""Searching straight from PyTorch. These run only where it is installed."""

import pytest

from precbisect import trace_layers, verify_plan
from precbisect.errors import ModelError, SampleError
from tests.helpers.searching import find, search

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


class Norm(torch.nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.drop, self.head = Norm(), torch.nn.Dropout(0.5), torch.nn.Linear(64, 16)

    def forward(self, x):
        return self.head(self.drop(self.norm(x)))


class Weighted(torch.nn.Module):
    def forward(self, values, unused=None, weights=None):
        return (values - weights).tanh()


def loud_rows(count):
    rows = torch.randn(count, 64, generator=torch.Generator().manual_seed(count))
    rows[:, 3] = 400
    return rows


def test_a_module_and_a_data_loader_give_the_module_and_the_line_at_fault(tmp_path):
    module = Tagger().train()
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(loud_rows(9), torch.zeros(9)), batch_size=4
    )
    result = search(module, loader)
    line = f"test_pytorch.py:{Norm.forward.__code__.co_firstlineno + 1}"
    assert (result.culprits[0].op_type, result.culprits[0].module, result.culprits[0].line) == (
        "Pow",
        "norm",
        line,
    )
    assert f"in norm ({line})" in str(result)
    assert (result.plan.shapes["x"].min, result.samples, module.drop.training) == ((1, 64), 3, True)
    result.save_source(tmp_path / "model.onnx")
    for model in (module, tmp_path / "model.onnx"):
        assert verify_plan(model, result.plan, [each for each, _ in loader], backend="emulator").target_met
    assert trace_layers(module, loud_rows(4), backend="emulator").first_blow_up == result.culprits[0].name


def test_arguments_keep_their_names_in_any_order():
    values, weights = torch.randn(2, 3), torch.randn(3, requires_grad=True)
    for inputs in ({"weights": weights, "label": 1, "values": values}, (values, torch.zeros(1), weights)):
        shapes = search(Weighted(), inputs).plan.shapes
        assert (shapes["values"].opt, shapes["weights"].opt) == ((2, 3), (3,))


def test_what_cannot_be_exported_says_why():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x.numpy() if x.sum() > 0 else -x

    with pytest.raises(SampleError, match="needs samples"):
        find(Tagger())
    with pytest.raises(SampleError, match=r"nothing for forward\(x\)"):
        find(Tagger(), {"tokens": loud_rows(2)})
    with pytest.raises(ModelError, match="PyTorch cannot export this Branching"):
        find(Branching(), torch.ones(3))
