"""PyTorch modules and source lines, as names for nodes."""

import pytest
from onnx import helper

from precbisect.errors import OptionError
from precbisect.graph.load import load_model
from precbisect.graph.origins import source_line
from precbisect.graph.selection import select
from tests.helpers.graphs import Builder

MODULES = ["m/block.1", "m/block.1/norm", "m/block.2/norm", "m/block.3/norm", "m/block.10/norm", "m/head"]


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        ("m.block.1", [0, 1]),
        ("m.block.1.*", [0, 1]),
        ("m.block.{1-3}.norm", [1, 2, 3]),
        ("m.block.{2,10}.norm", [2, 4]),
        ("m.block.{2-3,10}.norm", [2, 3, 4]),
        ("*.norm", [1, 2, 3, 4]),
        ("m.head", [5]),
    ],
)
def test_a_module_stands_for_the_nodes_in_it(pattern, places):
    g = Builder()
    x = g.input("x", [4])
    for module in MODULES:
        x = g.op("Tanh", f"/{module}/Tanh", x)
    model = load_model(g.model(x))
    assert select(model, pattern, low=False) == {f"/{MODULES[at]}/Tanh" for at in places}
    with pytest.raises(OptionError, match="no node, op type or module"):
        select(model, "m.block.4", low=False)


def test_the_line_is_the_innermost_outside_pytorch_from_either_exporter():
    frames = [("/src/net.py", 7), ("C:\\src\\layers.py", 42), ("/env/torch/nn/modules/linear.py", 134)]
    dynamo, script, bare = (helper.make_node("Relu", ["x"], ["y"]) for _ in range(3))
    stack = "\n".join(f'File "{file}", line {line}, in forward\n    return x' for file, line in frames)
    dynamo.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    script.doc_string = "".join(f"{file}({line}): forward\n" for file, line in reversed(frames))
    assert [source_line(node) for node in (dynamo, script, bare)] == ["layers.py:42", "layers.py:42", None]
