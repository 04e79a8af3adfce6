"""Export the INT8 benchmark's models, at batch sizes where INT8 can win, in the layout of export_models.py.

    pip download --no-deps nudenet==3.4.2 --dest wheels
    python benchmarks/export_int8_models.py resnet-50-x16 yolov8n-x16 --photos DIR --out models

DIR holds several hundred JPEG photos of ImageNet's classes. Each model gets eight samples, and unseen ones
that share no photo or sentence with them. The text is Python's language reference, which ships with Python.
The detector is NudeNet's YOLOv8n, which also finds faces. Install requirements-vision.txt.
"""

import argparse
import random
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnxruntime
import timm
import transformers
from export_models import Feed, Recipe, eager, export, write_feeds
from numpy.typing import NDArray
from PIL import Image, ImageOps
from published_models import SIDE, from_wheel

SAMPLES, UNSEEN = 8, 16
DETECTOR = "yolov8n-x16"


def list_photos(folder: Path) -> list[Path]:
    photos = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    random.Random(0).shuffle(photos)
    return photos


def pixels(paths: Sequence[Path], side: int, border: int = 0) -> NDArray[np.float32]:
    """The middle square of each photo, from 0 to 1, channels first."""
    squares = (ImageOps.fit(Image.open(path).convert("RGB"), (side + 2 * border,) * 2) for path in paths)
    images = np.stack([np.asarray(ImageOps.crop(square, border)) for square in squares])
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255))


def classifier(name: str, batch: int, photos: Sequence[Path]) -> Recipe:
    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True)
        mean, spread = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        call: Any = lambda net, pixel_values: {"logits": net(pixel_values)}  # noqa: E731
    else:
        model, call = eager(transformers.AutoModelForImageClassification, name), None
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        mean, spread = processor.image_mean, processor.image_std
    images = pixels(photos[: batch * (SAMPLES + UNSEEN)], 224, border=16)
    images = (images - np.array(mean, np.float32)[:, None, None]) / np.array(spread, np.float32)[
        :, None, None
    ]
    feeds = [{"pixel_values": each} for each in np.split(images, SAMPLES + UNSEEN)]
    return Recipe(model, feeds, ("logits",), call=call)


def text_encoder(name: str, batch: int, photos: Sequence[Path], length: int = 128) -> Recipe:
    """Paragraphs of prose, padded or cut to one length."""
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in re.split(r"\n\s*\n", text)}
    prose = sorted(each for each in paragraphs if len(each) > 150 and each[0].isupper() and each[-1] == ".")
    random.Random(0).shuffle(prose)
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), max_length=length, truncation=True)
    batches = (prose[at * batch : (at + 1) * batch] for at in range(SAMPLES + UNSEEN))
    encoded = (tokenize(texts, padding="max_length", return_tensors="np") for texts in batches)
    feeds = [{key: each[key] for key in ("input_ids", "attention_mask")} for each in encoded]
    return Recipe(eager(transformers.AutoModel, name), feeds)


def write_published(model: onnx.ModelProto, feeds: Sequence[Feed], folder: Path) -> None:
    """The first half of the feeds are the samples."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    write_feeds(feeds[: len(feeds) // 2], folder / "samples")
    write_feeds(feeds[len(feeds) // 2 :], folder / "unseen")


def export_detector(wheels: Path, photos: Sequence[Path], folder: Path, batch: int = 16) -> None:
    """Its raw head, on the photos in which it is surest of finding something."""
    model = from_wheel(wheels, "nudenet", "320n.onnx")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    scores = [session.run(None, {"images": pixels([path], SIDE)})[0][:, 4:].max() for path in photos]
    chosen = [photos[at] for at in sorted(np.argsort(scores)[-2 * SAMPLES * batch :])]
    for dimension, size in zip(
        model.graph.input[0].type.tensor_type.shape.dim, (batch, 3, SIDE, SIDE), strict=True
    ):
        dimension.dim_value = size
    write_published(model, [{"images": each} for each in np.split(pixels(chosen, SIDE), 2 * SAMPLES)], folder)


RECIPES = {
    "resnet-50-x16": partial(classifier, "timm/resnet50.a1_in1k", 16),
    "mobilenetv3-x16": partial(classifier, "timm/mobilenetv3_large_100.ra_in1k", 16),
    "efficientnet-b0-x16": partial(classifier, "timm/efficientnet_b0.ra_in1k", 16),
    "convnext-tiny-x16": partial(classifier, "timm/convnext_tiny.fb_in1k", 16),
    "vit-base-x8": partial(classifier, "google/vit-base-patch16-224", 8),
    "bert-base-16x128": partial(text_encoder, "google-bert/bert-base-uncased", 16),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*RECIPES, DETECTOR])
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--wheels", type=Path, default=Path("wheels"), help="the folder with NudeNet's wheel")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one folder per name")
    given = parser.parse_args()
    photos = list_photos(given.photos)
    for name in given.names:
        if name == DETECTOR:
            export_detector(given.wheels, photos, given.out / name)
        else:
            export(RECIPES[name](photos), given.out / name, trim=True, samples=SAMPLES)


if __name__ == "__main__":
    main()
