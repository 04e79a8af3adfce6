"""What the default target's guards read on pretrained models, in plain FP16 and under the plan.

    python benchmarks/guards.py MODELS_DIR [NAME ...]

MODELS_DIR is what export_models.py wrote; any folder with model.onnx and samples/ will do. Each model is
searched on the emulator without the guards and with them, to show the pins that they add. It prints Markdown.
"""

import argparse
from pathlib import Path

import precbisect


def guard_readings(folder: Path, plan: precbisect.Plan) -> str:
    found = precbisect.verify_plan(
        folder / "model.onnx", plan, folder / "samples", target="guards=0.05", backend="emulator"
    )
    return "; ".join(found.checks) or "nothing to guard"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.parent.name for path in arguments.models_dir.glob("*/model.onnx"))
    print("| Model | Pins without guards | With | Plain FP16 | Plan without guards | Plan with guards |")
    print("|---|---|---|---|---|---|")
    for name in names:
        folder = arguments.models_dir / name
        bare, guarded = (
            precbisect.find_culprit_layers(
                folder / "model.onnx", folder / "samples", target=target, backend="emulator"
            ).plan
            for target in ("rel_l2=1e-2", None)
        )
        plans = bare.model_copy(update={"fp32_nodes": (), "rewrites": ()}), bare, guarded
        cells = [name, str(len(bare.fp32_nodes)), str(len(guarded.fp32_nodes))]
        print(f"| {' | '.join([*cells, *(guard_readings(folder, plan) for plan in plans)])} |", flush=True)


if __name__ == "__main__":
    main()
