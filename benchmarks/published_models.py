"""Put three small published ONNX models, with real inputs, into the layout of export_models.py.

    pip download --no-deps silero-vad==6.3 swift-f0==0.3.0 nudenet==3.4.2 --dest wheels
    python benchmarks/published_models.py wheels --out models

They are Silero's streaming voice detector, the pitch tracker SwiftF0, and NudeNet's YOLOv8n, which also finds
faces and here gets NonMaxSuppression appended. It needs requirements-export.txt and the espeak-ng program.
"""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import sample_data
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

CHUNK, CONTEXT = 512, 64
SIDE = 320
SUPPRESSION = """
<ir_version: 8, opset_import: ["": 17]>
suppress (float[1, 22, 2100] head) => (float[found, 4] boxes, float[found] scores, int64[found] labels)
<int64[2] parts = {4, 18}, int64[1] most = {50}, float[1] overlap = {0.45}, float[1] least = {0.25},
 int64 one = {1}, int64 two = {2}, int64 zero = {0}>
{
    raw, classes = Split<axis = 1>(head, parts)
    centres = Transpose<perm = [0, 2, 1]>(raw)
    kept = NonMaxSuppression<center_point_box = 1>(centres, classes, most, overlap, least)
    labels = Gather<axis = 1>(kept, one)
    anchors = Gather<axis = 1>(kept, two)
    image = Gather(centres, zero)
    boxes = Gather(image, anchors)
    scores = GatherND(classes, kept)
}
"""


def from_wheel(wheels: Path, package: str, member: str) -> onnx.ModelProto:
    with zipfile.ZipFile(next(wheels.glob(f"{package}-*.whl"))) as wheel:
        return onnx.load_from_string(wheel.read(f"{package}/{member}"))


def voice_detector(wheels: Path) -> tuple[onnx.ModelProto, list[Feed]]:
    """Consecutive chunks of speech, each with the state that the one before it left."""
    model = from_wheel(wheels, "silero_vad", "data/silero_vad_16k_op15.onnx")
    session, feeds = onnxruntime.InferenceSession(model.SerializeToString()), []
    for speech in sample_data.speech()[:2]:
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, 32 * CHUNK, CHUNK):
            chunk = speech[None, start : start + CONTEXT + CHUNK]
            feeds.append({"input": chunk, "state": state, "sr": np.array(sample_data.SPEECH_RATE)})
            state = session.run(["stateN"], feeds[-1])[0]
    return model, feeds


def pitch_tracker(wheels: Path) -> tuple[onnx.ModelProto, list[Feed]]:
    """Only the unseen recordings begin with a quarter second of silence."""
    rate, random = sample_data.SPEECH_RATE, np.random.default_rng(0)
    limits = {"fmin": np.array(47, np.float32), "fmax": np.array(2093, np.float32)}
    clips = [
        speech[None, :rate] + random.normal(0, 1e-2, rate).astype(np.float32)
        for speech in sample_data.speech()
    ]
    for clip in clips[len(clips) // 2 :]:
        clip[:, : rate // 4] = 0
    return from_wheel(wheels, "swift_f0", "model.onnx"), [{"audio": clip, **limits} for clip in clips]


def detector(wheels: Path) -> tuple[onnx.ModelProto, list[Feed]]:
    model, tail = from_wheel(wheels, "nudenet", "320n.onnx"), onnx.parser.parse_model(SUPPRESSION)
    for dimension, size in zip(
        model.graph.input[0].type.tensor_type.shape.dim, (1, 3, SIDE, SIDE), strict=True
    ):
        dimension.dim_value = size
    tail.ir_version = model.ir_version
    model = onnx.compose.merge_models(model, tail, [("output0", "head")])
    # The two photos that show a person.
    views = [view for photo in sample_data.photos()[::6] for view in sample_data.crops(photo, 4)]
    pixels = (np.asarray(view.resize((SIDE, SIDE)), np.float32) / 255 for view in (*views[::2], *views[1::2]))
    return model, [{"images": image.transpose(2, 0, 1)[None].copy()} for image in pixels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", type=Path, help="the folder with the three wheels")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one folder per model")
    arguments = parser.parse_args()
    for name, make in (
        ("silero-vad", voice_detector),
        ("swift-f0", pitch_tracker),
        ("yolov8n-nms", detector),
    ):
        model, feeds = make(arguments.wheels)
        for number, feed in enumerate(feeds):
            folder = arguments.out / name / ("samples" if 2 * number < len(feeds) else "unseen")
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(folder / f"{number:02}.npz", **feed)
        onnx.save(model, arguments.out / name / "model.onnx")


if __name__ == "__main__":
    main()
