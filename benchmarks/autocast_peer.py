"""Convert a model to mixed FP16 with NVIDIA ModelOpt's AutoCast, calibrated on the given samples.

    python benchmarks/autocast_peer.py MODEL SAMPLES_DIR OUT.onnx

Inputs and outputs keep their types, and every other option is AutoCast's default. Standard output gets
one line of JSON. Its seconds cover loading, calibrating, converting and saving, and leave out imports.

AutoCast pins its own onnx, so install requirements-autocast.txt in an environment of its own.
"""

import argparse
import json
import sys
import time
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path


def convert(model: Path, samples: Path, out: Path) -> float:
    """Write the converted model, and return the wall seconds that it took."""
    # Imported here because AutoCast's logger binds to whatever standard output is at import.
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from modelopt.onnx.utils import save_onnx

    start = time.perf_counter()
    mixed = convert_to_mixed_precision(
        str(model), low_precision_type="fp16", keep_io_types=True, calibration_data=str(samples)
    )
    save_onnx(mixed, str(out))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="the FP32 ONNX model")
    parser.add_argument("samples", type=Path, help="a folder of .npz files whose keys are the input names")
    parser.add_argument("out", type=Path, help="where to write the mixed model")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"{arguments.model} is not a file. Write a model with export_models.py.")
    if not any(arguments.samples.glob("*.npz")):
        parser.error(f"{arguments.samples} holds no .npz files. Give the model's samples folder.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with redirect_stdout(sys.stderr):
        seconds = convert(arguments.model, arguments.samples, arguments.out)
    print(
        json.dumps({"tool": "autocast", "version": version("nvidia-modelopt"), "seconds": round(seconds, 2)})
    )


if __name__ == "__main__":
    main()
