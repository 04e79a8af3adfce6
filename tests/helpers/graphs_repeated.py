"""A transformer of repeated blocks, and builder faults to inject into it."""

from tests.helpers.graphs import normal

DEPTH = 12


def transformer(g):
    x = g.input("x", [8, 32])
    for at in range(DEPTH):

        def dense(name, value, at=at):
            weights = normal(32, 32, seed=[at, *name.encode()], scale=0.15)
            return g.op("MatMul", f"{at}.{name}", value, weights)

        normed = g.op("LayerNormalization", f"{at}.norm", x, [1.0] * 32)
        keys = g.op("Transpose", f"{at}.turn", dense("key", normed))
        scores = g.op("Mul", f"{at}.scale", g.op("MatMul", f"{at}.scores", dense("query", normed), keys), 0.2)
        mixed = g.op("MatMul", f"{at}.mix", g.op("Softmax", f"{at}.softmax", scores), dense("value", normed))
        x = g.op("Add", f"{at}.attended", x, mixed)
        x = g.op("Add", f"{at}.fed", x, dense("down", g.op("Tanh", f"{at}.act", dense("up", x))))
    return g.model(x), {"x": normal(8, 32)}


def each(name):
    return [f"{at}.{name}" for at in range(DEPTH)]


def noisy(nodes):
    return {"noisy": dict.fromkeys(nodes, 0.5)}


def hidden(nodes):
    """A fault that no trace sees, since it goes when the Softmax's input is marked."""
    marks = {node: node.replace("softmax", "scale_out") for node in nodes}
    return noisy(nodes) | {"mended_by_marking": marks}
