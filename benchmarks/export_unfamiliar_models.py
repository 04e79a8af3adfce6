"""Export six models of kinds other than encoders and classifiers, in the layout of export_models.py.

    pip download --no-deps rapidocr-onnxruntime==1.4.4 --dest downloads
    python benchmarks/export_unfamiliar_models.py gpt2-cache sd-vae-decoder --photos DIR --out models

DIR holds several hundred JPEG photos. The OCR models are PaddleOCR's PP-OCRv4, as RapidOCR converted them.
imdn-x4 needs IMDN_x4.pth in `downloads`, from the repository Zheng222/IMDN (Hui et al., 2019).
Install requirements-vision.txt.
"""

import argparse
import random
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from export_int8_models import list_photos, pixels, write_published
from export_models import Feed, Recipe, cached_decoder, eager, export
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from published_models import from_wheel
from sample_data import PASSAGES
from scipy import ndimage
from torch.nn import functional

# Half are samples, and half stay unseen.
FEEDS = 8
OCR_SIDE, LINE_SIZE, LINES_IN_BATCH = 640, (320, 48), 6


def page(number: int) -> Image.Image:
    """Prose above and below a table of figures."""
    chance, image = random.Random(number), Image.new("RGB", (612, 792), "white")
    draw, font, top = ImageDraw.Draw(image), ImageFont.load_default(11), 60 + 25 * number
    draw.multiline_text((60, top), textwrap.fill(PASSAGES[number], 90), "black", font)
    rows, columns, words = chance.randint(4, 10), chance.randint(3, 6), PASSAGES[number].split()
    for row, column in np.ndindex(rows, columns):
        left, y = 60 + column * 490 // columns, top + 120 + 20 * row
        text = f"{chance.uniform(0, 999):.1f}" if row and column else chance.choice(words)
        draw.rectangle((left, y, left + 490 // columns, y + 20), outline="gray")
        draw.text((left + 5, y + 4), text, "black", font)
    draw.multiline_text((60, top + 150 + 20 * rows), textwrap.fill(PASSAGES[~number], 90), "black", font)
    return image


def table_detector(photos: Sequence[Path], downloads: Path) -> Recipe:
    repo = "microsoft/table-transformer-detection"
    processor = transformers.AutoImageProcessor.from_pretrained(repo, backend="pil")
    feeds = [{"pixel_values": processor(page(at), return_tensors="np").pixel_values} for at in range(FEEDS)]
    return Recipe(eager(transformers.AutoModelForObjectDetection, repo), feeds, ("logits", "pred_boxes"))


class Imdn(torch.nn.Module):
    """Each block sets 16 channels aside after each Conv, and gates them by their means and deviations."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def conv(self, name: str, x: torch.Tensor, slope: float | None = None) -> torch.Tensor:
        weight, bias = (self.weights[f"module.{name}.{part}"] for part in ("weight", "bias"))
        x = functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)
        return x if slope is None else functional.leaky_relu(x, slope) if slope else x.relu()

    def block(self, name: str, x: torch.Tensor) -> torch.Tensor:
        kept, rest = [], x
        for step in (1, 2, 3):
            part, rest = self.conv(f"{name}.c{step}", rest, 0.05).split([16, 48], 1)
            kept.append(part)
        joined = torch.cat([*kept, self.conv(f"{name}.c4", rest)], 1)
        mean = joined.mean((2, 3), keepdim=True)
        contrast = mean + (joined - mean).pow(2).mean((2, 3), keepdim=True).sqrt()
        gate = self.conv(f"{name}.cca.conv_du.2", self.conv(f"{name}.cca.conv_du.0", contrast, 0)).sigmoid()
        return x + self.conv(f"{name}.c5", joined * gate)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = [self.conv("fea_conv", image)]
        for number in range(1, 7):
            maps.append(self.block(f"IMDB{number}", maps[-1]))
        fused = maps[0] + self.conv("LR_conv", self.conv("c.0", torch.cat(maps[1:], 1), 0.05))
        return {"upscaled": functional.pixel_shuffle(self.conv("upsampler.0", fused), 4)}


def super_resolution(photos: Sequence[Path], downloads: Path) -> Recipe:
    weights = torch.load(downloads / "IMDN_x4.pth", map_location="cpu", weights_only=True)
    return Recipe(Imdn(weights), [{"image": pixels([path], 256)} for path in photos[:FEEDS]], ("upscaled",))


def write_out(norm: Any) -> None:
    """By default a GroupNorm becomes InstanceNormalization, which TensorRT 8.6.0 runs only with cuDNN."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        groups = x.reshape(x.shape[0], norm.num_groups, -1)
        centred = groups - groups.mean(-1, keepdim=True)
        normal = (centred / (centred.pow(2).mean(-1, keepdim=True) + norm.eps).sqrt()).reshape(x.shape)
        shape = (-1, *[1] * (x.ndim - 2))
        return normal * norm.weight.reshape(shape) + norm.bias.reshape(shape)

    norm.forward = forward


@torch.no_grad()
def image_decoder(photos: Sequence[Path], downloads: Path) -> Recipe:
    """Stable Diffusion's, on the latents that its encoder makes of the photos."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    images = (torch.from_numpy(2 * pixels([path], 256) - 1) for path in photos[:FEEDS])
    feeds = [{"latent": model.encode(image).latent_dist.mean.numpy()} for image in images]
    for module in model.decoder.modules():
        if isinstance(module, torch.nn.GroupNorm):
            write_out(module)
    return Recipe(model, feeds, ("sample",), call=lambda net, latent: net.decode(latent))


def ocr_model(downloads: Path, part: str) -> onnx.ModelProto:
    return from_wheel(downloads, "rapidocr_onnxruntime", f"models/ch_PP-OCRv4_{part}_infer.onnx")


def with_text(photos: Sequence[Path], downloads: Path) -> Iterator[tuple[NDArray[Any], list[Any]]]:
    """The photos that show lines of text, as the OCR models take them, each with the slices of its lines."""
    session = onnxruntime.InferenceSession(ocr_model(downloads, "det").SerializeToString())
    for image in (2 * pixels([path], OCR_SIDE)[:, ::-1] - 1 for path in photos):
        boxes = ndimage.find_objects(ndimage.label(session.run(None, {"x": image})[0][0, 0] > 0.3)[0])
        lines = [(y, x) for y, x in boxes if x.stop - x.start > 3 * (y.stop - y.start) > 18]
        if len(lines) >= LINES_IN_BATCH:
            yield image, lines[:LINES_IN_BATCH]


def line_of(image: NDArray[Any], rows: slice, columns: slice) -> NDArray[Any]:
    """The segmenter marks only the core of a line. The result is padded to the recogniser's width."""
    border = rows.stop - rows.start
    rows, columns = (slice(max(each.start - border, 0), each.stop + border) for each in (rows, columns))
    crop, (width, height) = torch.from_numpy(image[..., rows, columns].copy()), LINE_SIZE
    used = min(width, height * crop.shape[3] // crop.shape[2])
    resized = functional.interpolate(crop, (height, used), mode="bilinear")
    return np.asarray(functional.pad(resized, (0, width - used)))


def export_ocr(part: str, photos: Sequence[Path], downloads: Path, folder: Path) -> None:
    feeds = list[Feed]()
    for _, (image, lines) in zip(range(FEEDS), with_text(photos, downloads), strict=False):
        feeds.append({"x": image if part == "det" else np.concatenate([line_of(image, *at) for at in lines])})
    write_published(ocr_model(downloads, part), feeds, folder)


RECIPES: dict[str, Callable[[Sequence[Path], Path], Recipe]] = {
    "gpt2-cache": lambda *_: cached_decoder("openai-community/gpt2"),
    "table-transformer": table_detector,
    "imdn-x4": super_resolution,
    "sd-vae-decoder": image_decoder,
}
OCR_PARTS = {"ocr-segmenter": "det", "ocr-recogniser": "rec"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*RECIPES, *OCR_PARTS])
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--downloads", type=Path, default=Path("downloads"), metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one folder per name")
    given = parser.parse_args()
    photos = list_photos(given.photos)
    for name in given.names:
        if name in OCR_PARTS:
            export_ocr(OCR_PARTS[name], photos, given.downloads, given.out / name)
        else:
            export(RECIPES[name](photos, given.downloads), given.out / name, trim=False)


if __name__ == "__main__":
    main()
