"""Export the benchmark models to ONNX, each with real inputs.

    python benchmarks/export_models.py t5-small pythia-14m --out models

Each name gives NAME/model.onnx, NAME/samples/*.npz for the search and NAME/unseen/*.npz to check its
answer. The keys of an .npz are the model's input names. Every export is compared with PyTorch.

Install requirements-export.txt. resnet-18, detr-resnet-50 and faster-rcnn need torchvision, which is tied
to another PyTorch release: install requirements-vision.txt in an environment of its own. whisper-tiny
needs the espeak-ng program.
"""

import argparse
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import sample_data
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

# Two FP32 runtimes differ by about 1e-6, and by more where a model amplifies rounding.
MAX_EXPORT_ERROR = 1e-3

NOT_ARITHMETIC = frozenset({
    "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Slice", "Concat", "Expand", "Gather", "Identity",
    "Split", "Flatten", "Shape", "Constant", "ConstantOfShape", "Cast", "Where", "Tile", "Range", "If",
    "Loop",
})  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    """A PyTorch model, its inputs and how it becomes ONNX."""

    model: torch.nn.Module
    feeds: list[Feed]
    outputs: tuple[str, ...] = ("last_hidden_state",)
    opset: int = 17
    call: Callable[..., Any] | None = None
    """Takes the model and the inputs by name, and returns the outputs by name. The default calls it."""
    export_options: dict[str, Any] = field(default_factory=dict)
    published: Path | None = None
    """An ONNX file to copy as it is, in place of an export."""


class Exportable(torch.nn.Module):
    """A recipe's model with positional inputs and a tuple of outputs, as the exporters want."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model = recipe.model
        self.recipe = recipe

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self.recipe.feeds[0], inputs, strict=True))
        result = self.recipe.call(self.model, **named) if self.recipe.call else self.model(**named)
        return tuple(result[name] for name in self.recipe.outputs)


def eager(kind: Any, repo: str, **options: Any) -> Any:
    """A pretrained model in FP32, with attention written out as separate ops."""
    return kind.from_pretrained(repo, attn_implementation="eager", dtype=torch.float32, **options)


def token_feeds(repo: str, batch: int, length: int) -> list[Feed]:
    """Batches of real tokens with no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    passages = [tokenizer(text, add_special_tokens=False).input_ids for text in sample_data.PASSAGES]
    if batch == 1:
        batches = [np.array([ids[:length]], np.int64) for ids in passages]
    else:
        # One passage cannot fill a batch, so the rows are overlapping windows over half of the text.
        batches = []
        for half in (passages[:4], passages[4:]):
            windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(half).astype(np.int64), length)
            batches += np.split(windows[np.linspace(0, len(windows) - 1, 2 * batch, dtype=int)], 2)
    return [{"input_ids": ids} for ids in batches]


def photo_feeds(repo: str, batch: int = 1, **options: Any) -> list[Feed]:
    """The photos as the model's own preprocessor prepares them."""
    processor = transformers.AutoImageProcessor.from_pretrained(repo, backend="pil", **options)
    batches = [[photo] if batch == 1 else sample_data.crops(photo, batch) for photo in sample_data.photos()]
    return [{"pixel_values": processor(images, return_tensors="np").pixel_values} for images in batches]


def t5_encoder(repo: str, batch: int = 1, length: int = 32) -> Recipe:
    return Recipe(eager(transformers.T5EncoderModel, repo), token_feeds(repo, batch, length))


def decoder(repo: str, opset: int, batch: int = 1, length: int = 32) -> Recipe:
    model = eager(transformers.AutoModel, repo, use_cache=False)
    # With no mask, transformers looks for packed sequences with an op that the exporter lacks.
    feeds = [
        {**feed, "attention_mask": np.ones_like(feed["input_ids"])}
        for feed in token_feeds(repo, batch, length)
    ]
    return Recipe(model, feeds, opset=opset)


def language_model(repo: str) -> Recipe:
    model = eager(transformers.AutoModelForCausalLM, repo, use_cache=False)
    return replace(decoder(repo, opset=17), model=model, outputs=("logits",))


@torch.no_grad()
def cached_decoder(repo: str) -> Recipe:
    """A language model that takes and gives its KV cache. Each feed is one step after a short prompt."""
    model = eager(transformers.AutoModelForCausalLM, repo)
    layers = range(model.config.num_hidden_layers)
    past = [f"past_key_values.{layer}.{part}" for layer in layers for part in ("key", "value")]
    present = [name.replace("past_key_values", "present") for name in past]

    def flat(cache: Any) -> list[torch.Tensor]:
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    def call(net: Any, input_ids: Any, attention_mask: Any, position_ids: Any, **given: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in layers:
            cache.update(given[past[2 * layer]], given[past[2 * layer + 1]], layer)
        result = net(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
        )
        return {"logits": result.logits, **dict(zip(present, flat(result.past_key_values), strict=True))}

    feeds = []
    for number, feed in enumerate(token_feeds(repo, 1, 32)):
        # The exporter traces the first feed, and would take a length of 1 for a constant.
        ids, old, new = feed["input_ids"], 8 + 2 * number, 1 if number else 4
        cache = model(torch.from_numpy(ids[:, :old]), use_cache=True).past_key_values
        feeds.append(
            {
                "input_ids": ids[:, old : old + new],
                "attention_mask": np.ones((1, old + new), np.int64),
                "position_ids": np.arange(old, old + new)[None],
                **{name: tensor.numpy() for name, tensor in zip(past, flat(cache), strict=True)},
            }
        )
    total = "past_length + length"
    axes = {name: {1: "length"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {name: {2: "past_length"} for name in past} | {name: {2: total} for name in present}
    axes["attention_mask"] = {1: total}
    return Recipe(model, feeds, ("logits", *present), call=call, export_options={"dynamic_axes": axes})


def text_encoder(repo: str, opset: int, batch: int, length: int) -> Recipe:
    """Every other row is padded to half its length."""
    mask = np.ones((batch, length), np.int64)
    mask[1::2, length // 2 :] = 0
    feeds = [{**feed, "attention_mask": mask} for feed in token_feeds(repo, batch, length)]
    return Recipe(eager(transformers.AutoModel, repo), feeds, opset=opset)


def classifier(repo: str, opset: int, batch: int = 1) -> Recipe:
    model = eager(transformers.AutoModelForImageClassification, repo)
    return Recipe(model, photo_feeds(repo, batch), ("logits",), opset)


def timm_classifier(name: str) -> Recipe:
    import timm

    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    feeds = [{"pixel_values": transform(photo)[None].numpy()} for photo in sample_data.photos()]
    return Recipe(model, feeds, ("logits",), call=lambda net, pixel_values: {"logits": net(pixel_values)})


def detr() -> Recipe:
    repo = "facebook/detr-resnet-50"
    model = eager(transformers.DetrForObjectDetection, repo)
    return Recipe(model, photo_feeds(repo, size={"height": 224, "width": 224}), ("logits", "pred_boxes"))


def whisper_encoder() -> Recipe:
    repo = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repo)
    feeds = [
        dict(extractor(recording, sampling_rate=sample_data.SPEECH_RATE, return_tensors="np"))
        for recording in sample_data.speech()
    ]
    model = eager(transformers.WhisperModel, repo).encoder
    # The dynamo exporter writes no opset below 18.
    return Recipe(model, feeds, opset=18, export_options={"dynamo": True, "external_data": True})


def minilm() -> Recipe:
    source = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    feeds = [
        dict(tokenizer(passage.split(". ")[:batch], padding=True, return_tensors="np"))
        for passage, batch in zip(sample_data.PASSAGES, (2, 4, 3, 5, 3, 5, 2, 4), strict=True)
    ]
    published = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return Recipe(eager(transformers.AutoModel, source), feeds, published=published)


def dinov2(batch: int) -> Recipe:
    repo = "facebook/dinov2-small"
    model = eager(transformers.AutoModel, repo)
    feeds = photo_feeds(repo, batch)
    # The position embeddings are resized bicubically on every call. At a fixed image size the result is a
    # constant, and TensorRT then has no Resize to parse.
    embeddings = model.embeddings
    pixels = torch.from_numpy(feeds[0]["pixel_values"])
    positions = embeddings.interpolate_pos_encoding(embeddings(pixels), *pixels.shape[2:])
    embeddings.position_embeddings = torch.nn.Parameter(positions)
    embeddings.interpolate_pos_encoding = lambda *_: embeddings.position_embeddings
    return Recipe(model, feeds, opset=14)


def faster_rcnn() -> Recipe:
    """An untrained detector, for its graph: NonMaxSuppression, RoiAlign and a varying box count."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.transforms.functional import to_tensor

    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = FasterRCNN(
        backbone,
        num_classes=4,
        min_size=224,
        max_size=224,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_test=50,
        box_score_thresh=0.3,
    )
    feeds = [{"image": to_tensor(photo.resize((224, 224))).numpy()} for photo in sample_data.photos()]
    outputs = ("boxes", "labels", "scores")
    return Recipe(
        model,
        feeds,
        outputs,
        call=lambda net, image: net([image])[0],
        export_options={"dynamic_axes": {name: {0: "detections"} for name in outputs}},
    )


RECIPES: dict[str, Callable[[], Recipe]] = {
    "t5-small": partial(t5_encoder, "google-t5/t5-small"),
    "t5-small-32x128": partial(t5_encoder, "google-t5/t5-small", batch=32, length=128),
    "flan-t5-small": partial(t5_encoder, "google/flan-t5-small"),
    "flan-t5-small-32x128": partial(t5_encoder, "google/flan-t5-small", batch=32, length=128),
    "pythia-70m-16x128": partial(decoder, "EleutherAI/pythia-70m", opset=17, batch=16, length=128),
    "pythia-70m-logits": partial(language_model, "EleutherAI/pythia-70m"),
    "pythia-70m-cache": partial(cached_decoder, "EleutherAI/pythia-70m"),
    "pythia-1b-cache": partial(cached_decoder, "EleutherAI/pythia-1b"),
    "smollm2-135m-cache": partial(cached_decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2-cache": partial(cached_decoder, "distilbert/distilgpt2"),
    "albert-base-14": partial(text_encoder, "albert/albert-base-v2", opset=14, batch=8, length=128),
    "distilbert-14": partial(
        text_encoder, "distilbert/distilbert-base-uncased", opset=14, batch=8, length=128
    ),
    "bart-large-14": partial(text_encoder, "facebook/bart-large-mnli", opset=14, batch=2, length=128),
    "pythia-14m": partial(decoder, "EleutherAI/pythia-14m", opset=17),
    "distilgpt2": partial(decoder, "distilbert/distilgpt2", opset=14),
    "vit-base-14": partial(classifier, "google/vit-base-patch16-224", opset=14),
    "vit-base-14-x4": partial(classifier, "google/vit-base-patch16-224", opset=14, batch=4),
    "vit-base-17": partial(classifier, "google/vit-base-patch16-224", opset=17),
    "resnet-50": partial(classifier, "microsoft/resnet-50", opset=17),
    "resnet-18": partial(timm_classifier, "resnet18.a1_in1k"),
    "detr-resnet-50": detr,
    "whisper-tiny": whisper_encoder,
    "minilm": minilm,
    "dinov2-small-14-x4": partial(dinov2, batch=4),
    "faster-rcnn": faster_rcnn,
}


def trim_vocabulary(recipe: Recipe) -> Recipe:
    """Cut the model's embedding table, in place, to the tokens in use, and renumber the ids to match."""
    if recipe.published or "input_ids" not in recipe.feeds[0] or "logits" in recipe.outputs:
        return recipe
    used = np.unique(np.concatenate([feed["input_ids"].ravel() for feed in recipe.feeds]))
    rows = recipe.model.get_input_embeddings().weight[torch.from_numpy(used)]
    recipe.model.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows))
    feeds = [{**feed, "input_ids": np.searchsorted(used, feed["input_ids"])} for feed in recipe.feeds]
    return replace(recipe, feeds=feeds)


def tensors(feed: Feed) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in feed.values())


def write_model(recipe: Recipe, path: Path) -> None:
    if recipe.published:
        shutil.copyfile(recipe.published, path)
        return
    with warnings.catch_warnings():
        # The tracer warns of every branch that it fixes; the comparison with PyTorch covers those.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Exportable(recipe).eval(),
            tensors(recipe.feeds[0]),
            str(path),
            input_names=list(recipe.feeds[0]),
            output_names=list(recipe.outputs),
            opset_version=recipe.opset,
            **{"dynamo": False, **recipe.export_options},
        )


def write_feeds(feeds: Sequence[Feed], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index}.npz", **feed)


def export_error(path: Path, feeds: Sequence[Feed], expected: Sequence[Sequence[torch.Tensor]]) -> float:
    """Relative L2 error of ONNX Runtime against PyTorch, on the worst output and sample."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for feed, outputs in zip(feeds, expected, strict=True):
        for got, want in zip(session.run(None, feed), (tensor.numpy() for tensor in outputs), strict=True):
            same_shape = got.shape == want.shape
            errors.append(np.linalg.norm(got - want) / np.linalg.norm(want) if same_shape else np.inf)
    return float(np.max(errors))


def count_arithmetic_nodes(path: Path) -> int:
    """Nodes of the main graph that have a float output and do more than move or select values."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
    floats = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    return sum(
        node.op_type not in NOT_ARITHMETIC and not floats.isdisjoint(node.output) for node in graph.node
    )


@torch.no_grad()
def export(recipe: Recipe, folder: Path, trim: bool, samples: int | None = None) -> None:
    """The first `samples` feeds, or else the first half, are the search's. The rest stay unseen."""
    # Taken before the vocabulary is cut, so that the comparison proves that step too.
    reference = Exportable(recipe).eval()
    expected = [reference(*tensors(feed)) for feed in recipe.feeds]
    if trim:
        recipe = trim_vocabulary(recipe)

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    write_model(recipe, path)
    error = export_error(path, recipe.feeds, expected)
    if not error <= MAX_EXPORT_ERROR:
        raise SystemExit(
            f"{path} differs from PyTorch by {error:.1e}; the limit is {MAX_EXPORT_ERROR:.0e}. "
            "Export with the versions in the requirements files."
        )
    samples = samples or len(recipe.feeds) // 2
    write_feeds(recipe.feeds[:samples], folder / "samples")
    write_feeds(recipe.feeds[samples:], folder / "unseen")
    print(f"{folder.name}: {count_arithmetic_nodes(path)} arithmetic nodes, {error:.1e} from PyTorch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help="\n".join(RECIPES))
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets one folder per name")
    parser.add_argument(
        "--trim-vocabulary",
        action="store_true",
        help="keep only the embeddings of the tokens in use: a smaller file with the same outputs\n"
        "(no effect on minilm, which stays as published, or on models that take no tokens or give logits)",
    )
    arguments = parser.parse_args()
    for name in arguments.names:
        export(RECIPES[name](), arguments.out / name, arguments.trim_vocabulary)


if __name__ == "__main__":
    main()
