"""Run `precbisect find` on the emulator over varied pretrained models, and check each plan on unseen samples.

    python benchmarks/pretrained.py MODELS_DIR

MODELS_DIR is what export_models.py wrote. It prints Markdown.
"""

import argparse
import tempfile
from pathlib import Path

import onnx

import precbisect

_CLASSIFIER = ("rel_l2=1e-2", "top1=1")
# The model, its target, and whether it gets real samples.
RUNS = (
    ("resnet-18", _CLASSIFIER, True),
    ("resnet-50", _CLASSIFIER, True),
    ("vit-base-14", _CLASSIFIER, True),
    ("vit-base-17", _CLASSIFIER, True),
    ("detr-resnet-50", None, True),
    ("faster-rcnn", ("boxes,scores,labels:rows=0.9",), True),
    ("whisper-tiny", None, True),
    ("minilm", None, True),
    ("minilm", None, False),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models_dir", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    print("| Model | Target | FP16 error | With the plan | Unseen | FP32 nodes | Culprits | Trials |")
    print("|---|---|---|---|---|---|---|---|")
    for name, target, real in RUNS:
        if arguments.names and name not in arguments.names:
            continue
        folder = arguments.models_dir / name
        model = folder / "model.onnx"
        result = precbisect.find_culprit_layers(
            model, folder / "samples" if real else None, target=target, backend="emulator"
        )
        unseen = precbisect.verify_plan(model, result.plan, folder / "unseen", backend="emulator")
        with tempfile.TemporaryDirectory() as scratch:
            result.save_onnx(Path(scratch, "mixed.onnx"))
            onnx.checker.check_model(Path(scratch, "mixed.onnx"), full_check=True)
        cells = [
            name if real else f"{name}, no inputs",
            ", ".join(f"`{spec}`" for spec in target) if target else "default",
            f"{result.plan.error_before:.1e}",
            f"{result.plan.error_after:.1e}" + ("" if result.target_met else " (missed)"),
            f"{unseen.error:.1e}" + ("" if unseen.target_met else " (missed)"),
            f"{result.fp32_arithmetic_nodes} of {result.arithmetic_nodes}",
            ", ".join(group.title for group in result.groups) or "none",
            str(result.plan.trials),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
