"""Real Polygraphy builds with the exported script."""

import os
import shlex
import subprocess
import sys

import pytest

from precbisect import BuildOptions, export_plan, verify_plan
from precbisect.common.signature import ShapeRange
from tests.helpers.graphs import broken_norm
from tests.helpers.plans import plan_for

pytestmark = pytest.mark.gpu

_MAIN = "import sys; from polygraphy.tools._main import main; sys.exit(main())"


def start_build(model, plan, folder):
    export_plan(model, plan, folder)
    # The `polygraphy` on PATH, if there is one, may belong to another interpreter.
    launcher = folder / "launcher"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", _MAIN])} "$@"\n')
    launcher.chmod(0o755)
    environment = os.environ | {"POLYGRAPHY": str(launcher), "ENGINE": str(folder / "built.engine")}
    command = ["sh", str(folder / "polygraphy.sh")]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_polygraphy_builds_a_passing_engine_only_with_the_pins(weak_tensorrt, tmp_path):
    model, sample = broken_norm("rows")
    # trtexec cannot hold this name, so the copy that Polygraphy parses has another.
    square = model.graph.node[0].name = "it's a, $(square)"
    # So small a graph would stay in FP32 if the builder were free to choose.
    settings = {
        "build": BuildOptions(strict_fp16=True),
        "shapes": {"x": ShapeRange((1, 64), (4, 64), (8, 64))},
    }
    plans = {"pinned": plan_for(model, square, "mean", **settings), "plain": plan_for(model, **settings)}
    builds = {name: start_build(model, plan, tmp_path / name) for name, plan in plans.items()}
    logs = {name: build.communicate()[0] for name, build in builds.items()}
    assert [build.returncode for build in builds.values()] == [0, 0], "\n".join(logs.values())

    pinned, plain = (
        verify_plan(model, plan, [sample], engine=tmp_path / name / "built.engine")
        for name, plan in plans.items()
    )
    assert pinned.target_met, pinned.verdict
    assert plain.error > 0.5, plain.verdict
