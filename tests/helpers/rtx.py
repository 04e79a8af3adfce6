"""TensorRT-RTX's real parser and builder, which need no GPU."""

from types import SimpleNamespace

from precbisect.common.signature import ShapeRange
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import Builder

ROWS = {"x": ShapeRange((1, 8), (4, 8), (4097, 8))}


def parse(trt, proto):
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    maker = trt.Builder(logger)
    network = maker.create_network(0)
    parser = trt.OnnxParser(network, logger)
    is_parsed = parser.parse(proto.SerializeToString())
    return SimpleNamespace(is_parsed=is_parsed, network=network, maker=maker, alive=(logger, parser))


def builds(trt, model, rules, pins=()):
    parsed = parse(trt, with_weights(*typed_graph(model, decide(model, pins, rules=rules))))
    config, profile = parsed.maker.create_builder_config(), parsed.maker.create_optimization_profile()
    if parsed.is_parsed and parsed.network.get_input(0).shape[0] == -1:
        profile.set_shape("x", ROWS["x"].min, ROWS["x"].opt, ROWS["x"].max)
        config.add_optimization_profile(profile)
    return parsed.is_parsed and parsed.maker.build_serialized_network(parsed.network, config) is not None


def between_tanhs(make, shape, opset=17):
    g = Builder()
    value = make(g, g.op("Tanh", "first", g.input("x", shape)))
    return load_model(g.model(g.op("Tanh", "last", value), opset=opset))
