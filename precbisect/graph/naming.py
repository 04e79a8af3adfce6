"""Giving every node a stable id and every value a name of its own.

Saved plans refer to these ids, so the way in which they are derived must never change.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes.common import InlinePass

from precbisect.graph.protos import NameSource

_PATH_KEY = "precbisect.path."
_PLUGIN_NAME = re.compile(r"_TRT$|Plugin")
_PLUGIN_DOMAIN = re.compile(r"(^|\.)(trt|tensorrt)(\.|$)")


def plugin_functions(model: ModelProto, named: Collection[str]) -> tuple[str, ...]:
    """The local functions that stand for TensorRT plugins."""
    return tuple(
        sorted(
            function.name
            for function in model.functions
            if function.name in named
            or _PLUGIN_NAME.search(function.name)
            or _PLUGIN_DOMAIN.search(function.domain)
            or "plugin_version" in (*function.attribute, *(given.name for given in function.attribute_proto))
        )
    )


def normalize(skeleton: ModelProto, plugin_ops: Collection[str]) -> ModelProto:
    """Return the model sorted, with functions inlined, node ids as node names, and no name used twice."""
    model = ir.from_proto(skeleton)
    model.graph.sort()
    # The inliner copies a call's metadata on to the nodes that replace it, outermost call first.
    for number, graph in enumerate([model.graph, *(function.graph for function in model.functions.values())]):
        for node, name in _ids(graph):
            node.metadata_props[f"{_PATH_KEY}{number}"] = name
    if model.functions:
        InlinePass(lambda function: function.name not in plugin_ops)(model)

    paths = {node: _take_path(node) for node in model.graph.all_nodes()}
    ids = NameSource(path[0] for path in paths.values() if len(path) == 1)
    for node, path in paths.items():
        node.name = path[0] if len(path) == 1 else ids.claim("/".join(path))
    for function in model.functions.values():
        for node in function.all_nodes():
            _take_path(node)
    _separate_value_names(model)
    return ir.to_proto(model)


def _take_path(node: ir.Node) -> list[str]:
    return [node.metadata_props.pop(key) for key in list(node.metadata_props) if key.startswith(_PATH_KEY)]


def _ids(graph: ir.Graph) -> Iterator[tuple[ir.Node, str]]:
    counts = Counter(node.name for node in graph.all_nodes())
    unique = {name for name, count in counts.items() if name and count == 1}
    derived = NameSource(unique)

    def visit(nodes: Iterable[ir.Node], scope: str) -> Iterator[tuple[ir.Node, str]]:
        for node in nodes:
            output = next((value.name for value in node.outputs if value.name), "")
            name = node.name if node.name in unique else derived.claim(f"{scope}{node.op_type}_{output}")
            yield node, name
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
                    yield from visit(attribute.as_graph(), f"{name}/{attribute.name}/")

    return visit(graph, "")


def _separate_value_names(model: ir.Model) -> None:
    """Sibling subgraphs may reuse a name. The main graph comes first, so it keeps all of its own."""
    values = dict.fromkeys(
        value
        for graph in model.graphs()
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(v for node in graph for v in node.outputs),
        )
    )
    fresh = NameSource(value.name or "" for value in values)
    seen: set[str] = set()
    for value in values:
        if value.name and value.name in seen:
            value.name = fresh.claim(value.name)
        seen.add(value.name or "")
