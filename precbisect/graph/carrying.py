"""The ways by which a graph carries an input on to an output, as it does with state."""

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

_BLENDS = ("Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Sub", "Sum", "Clip", "CumSum")
# The input that each output of a recurrent layer goes on from.
_RECURRENT = {"RNN": {1: 5}, "GRU": {1: 5}, "LSTM": {1: 5, 2: 6}}


def _moved_from(model: Model, value: str) -> set[str]:
    """The value, and those that it is made of by moving alone."""
    found = [value]
    for name in found:
        if (node := model.producer.get(name)) and node.has(Trait.MOVES):
            found += [
                each
                for each in (node.inputs if node.op_type == "Concat" else node.inputs[:1])
                if each not in found
            ]
        elif node and node.op_type == "If":
            found += [body.outputs[node.outputs.index(name)] for body in node.subgraphs.values()]
    return set(found)


def appended_to(model: Model, output: str) -> str | None:
    """The input that this output continues, as a KV cache's does."""
    node = model.producer.get(model.origin(output))
    first = model.origin(node.inputs[0]) if node and node.op_type == "Concat" else None
    return first if first in model.graph.inputs else None


def through_rnn(model: Model, name: str, output: str) -> bool:
    """Whether the input is a recurrent layer's initial state, and the output its final one."""
    for value in _moved_from(model, output):
        if node := model.producer.get(value):
            slot = _RECURRENT.get(node.op_type, {}).get(node.outputs.index(value), len(node.inputs))
            if slot < len(node.inputs) and name in _moved_from(model, node.inputs[slot]):
                return True
    return False


def carried_path(model: Model, name: str, output: str) -> list[Node]:
    """The nodes that take the input's values to the output one by one, with no product or activation."""
    reached, nodes = {name}, []
    for node in model.nodes.values():
        ends = (value for body in node.subgraphs.values() for value in body.outputs)
        passes = node.has(Trait.MOVES) or node.op_type in (*_BLENDS, "ScatterND")
        if not reached.isdisjoint(node.inputs if passes else ends if node.op_type == "If" else ()):
            reached.update(node.outputs)
            nodes.append(node)
    needed, path = {output}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs, *(body.outputs for body in node.subgraphs.values()))
            path.append(node)
    return path[::-1]
