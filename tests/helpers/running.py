"""A model as a function from a sample to its outputs."""

import onnxruntime

from precbisect.api.arguments import load_planned
from precbisect.backends.emulator.interpreter import Interpreter


def emulated(model, plan, is_plain=False):
    planned = load_planned(model, plan, False, None, None)
    assignment = planned.candidate.plain_fp16 if is_plain else planned.candidate.assignment
    interpreter, typing = Interpreter(assignment.model(planned.model)), assignment.typing(planned.model)
    return lambda feed: interpreter.run(feed, typing)


def exact(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(outputs, session.run(None, feed), strict=True))
