"""A searched model for each kind of rewrite, and ways to see the rewrites in a file or a build."""

import json
import os
import sys
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from precbisect import NotRunWarning, Result, Trtexec, build_engine, verify_plan
from tests.helpers import trtexec_stand_in
from tests.helpers.graphs import names, with_outlier
from tests.helpers.graphs_rewritten import WIDTH, Net, attention, feed, padding, rms
from tests.helpers.searching import kinds, search
from tests.helpers.sshd import write_program

# In the order in which they are applied.
KINDS = ["fuse_norms", "centre_keys", "clamp_masks", "rescale"]
# A node that must be in FP32 without each rewrite, and need not be with it.
FREED = {"fuse_norms": "square", "centre_keys": "scores", "clamp_masks": "mask", "rescale": "stream"}
each_case = pytest.mark.parametrize("name", [*KINDS, "all"])
each_kind = pytest.mark.parametrize("kind", KINDS)
verify = partial(verify_plan, backend="emulator")


def large_stream(g):
    x = g.input("x", [8, WIDTH])
    return g.dense(rms(g, g.Add(x, g.dense(x, 4e4, name="branch"), name="stream")), name="out")


def split_norm(g):
    z = g.input("z", [4, WIDTH])
    centred = g.Sub(z, g.ReduceMean(z, axes=[-1], name="mean"), name="centre")
    variance = g.ReduceMean(g.Pow(centred, 2.0, name="square"), axes=[-1], name="variance")
    scaled = g.Div(centred, g.Sqrt(g.Add(variance, 1e-5, name="shift"), name="root"), name="scale")
    return g.dense(g.Add(g.Mul(scaled, g.weight(WIDTH)), g.weight(WIDTH), name="norm"), name="head")


def lowest_mask(g, scores, keep):
    hidden = g.Sub(1.0, g.Cast(keep, to=onnx.TensorProto.FLOAT))
    return g.Add(scores, g.Mul(hidden, float(np.finfo(np.float32).min), name="mask"), name="masked")


BLOCKS = {
    "fuse_norms": lambda g: [split_norm(g)],
    "centre_keys": lambda g: [attention(g)[0]],
    "clamp_masks": lambda g: [
        g.MatMul(attention(g, mask=lowest_mask, offset=0)[0], g.weight(16, 16), name="out")
    ],
    "rescale": lambda g: [large_stream(g)],
    "all": lambda g: [large_stream(g), split_norm(g), attention(g, mask=lowest_mask)[0]],
}


@dataclass(frozen=True)
class Rewritten:
    kinds: list
    model: onnx.ModelProto
    sample: dict
    unseen: dict
    result: Result

    @property
    def plan(self):
        return self.result.plan

    @property
    def freed(self):
        return {FREED[kind] for kind in self.kinds}

    @property
    def pin_form(self):
        return {*names(self.result), *(name for each in self.plan.rewrites for name in each.fallback)}

    @property
    def pins_left(self):
        return {culprit.name for culprit in self.result.culprits if culprit.cure == "pin"}

    def edited(self, folder, edit):
        document = json.loads(self.plan.model_dump_json())
        edit(document)
        (folder / "plan.json").write_text(json.dumps(document))
        return folder / "plan.json"

    def files(self, folder):
        """The model, the plan and the sample."""
        onnx.save(self.model, folder / "model.onnx")
        self.plan.save(folder / "plan.json")
        np.savez(folder / "sample.npz", **self.sample)
        return folder / "model.onnx", folder / "plan.json", folder / "sample.npz"


@cache
def found(name):
    g = Net(14)
    model = g.done(*BLOCKS[name](g))
    sample = feed(model, keep=padding(), z=with_outlier(4, WIDTH))
    unseen = feed(model, 1, keep=padding(masked_row=True), z=with_outlier(4, WIDTH, seed=1))
    case = Rewritten(KINDS if name == "all" else [name], model, sample, unseen, search(model, sample))
    assert kinds(case.result) == case.kinds
    return case


def entry(document, kind):
    [rewrite] = [each for each in document["rewrites"] if each["kind"] == kind]
    return rewrite


def rewrites_in(model):
    """The kinds whose work shows in an ONNX model."""
    nodes = {node.name: node.op_type for node in model.graph.node}
    signs = {
        "fuse_norms": nodes.get("norm") == "LayerNormalization" and "square" not in nodes,
        "centre_keys": nodes.get("scores__centre") == "Sub",
        "clamp_masks": nodes.get("softmax__floor") == "Max",
        "rescale": nodes.get("stream__rescale") == "Mul",
    }
    return [kind for kind in KINDS if signs[kind]]


def computing_in_fp32(mixed):
    """The nodes of a mixed ONNX whose result is FP32."""
    graph = onnx.shape_inference.infer_shapes(mixed, strict_mode=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    return {node.name for node in graph.node if types[node.output[0]] == onnx.TensorProto.FLOAT}


def run_unoptimised(model, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, sample)


def error_between(source, other, sample):
    pairs = zip(run_unoptimised(source, sample), run_unoptimised(other, sample), strict=True)
    return np.max([np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for wanted, got in pairs])


def exported(folder):
    return onnx.load(folder / "model.fp32.onnx"), onnx.load(folder / "model.mixed.onnx")


def listed_as_fp32(value):
    return {item.rpartition(":")[0] for item in value.split(",") if item.endswith(":fp32")}


def retrained(model):
    copy, rng = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(5)
    for tensor in (tensor for tensor in copy.graph.initializer if tensor.dims):
        values = numpy_helper.to_array(tensor)
        changed = values * rng.uniform(0.7, 1, values.shape).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    return copy


class StandIn:
    """A trtexec whose engine is the ONNX file that it was given."""

    def __init__(self, folder, version):
        if os.name != "posix":
            pytest.skip("the stand-in needs a POSIX shell")
        self.folder, self.program, self.engine = folder, folder / "trtexec", folder / "model.engine"
        write_program(self.program, sys.executable, "-SE", trtexec_stand_in.__file__, folder)
        (folder / "settings.json").write_text(json.dumps({"version": version, "outputs": {}}))

    def build(self, model, plan, **options):
        with pytest.warns(NotRunWarning):
            build_engine(model, plan, self.engine, trtexec=Trtexec(path=self.program), **options)

    @property
    def graph(self):
        return onnx.load(self.engine, "protobuf", load_external_data=False)

    @property
    def flags(self):
        return json.loads((self.folder / "calls").read_text().splitlines()[-1])["flags"]

    @property
    def pins(self):
        return listed_as_fp32(self.flags.get("--layerPrecisions", ""))
