"""Folders as people have them give the samples that the clean files do."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from precbisect import find_culprit_layers
from precbisect.errors import SampleError
from precbisect.samples import load_samples
from tests.helpers.graphs import Builder, broken_norm, names, normal
from tests.helpers.paths import ROOT
from tests.helpers.samples import IMAGE, PAIRS, STACK, TEXT, same, spec

MANUAL = ROOT / "docs" / "samples.md"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(pattern, arrays, name=""):
    for number, array in enumerate(arrays):
        (path := Path(pattern.format(number))).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pb":
            onnx.save_tensor(numpy_helper.from_array(array, name), path)
        else:
            np.save(path, array)


def values_of(name):
    return [pair[name] for pair in PAIRS]


@pytest.mark.parametrize(
    ("inputs", "others"),
    [
        ("input_{}.npy", "output_{}.npy"),
        ("input_{}.npy", "features_{}.npy"),
        ("x{}.npy", "y{}.npy"),
        ("{}.npy", "{}_label.npy"),
        ("frame{}.npy", "frame{}.golden.npy"),
        ("frame{}.npy", "depth_map_{}.npy"),
        ("{}/image.npy", "{}/expected.npy"),
        ("inputs/{}.npy", "outputs/{}.npy"),
        ("x/{}.npy", "masks/{}.npy"),
        ("inputs/{}.npy", "features/{}.npy"),
        ("{}/testInput.npy", "{}/expectedOutput.npy"),
        ("{}/cat.npy", "{}/cat_depth_map.npy"),
        ("{}/sample.npy", "{}/sample_output_fp16.npy"),
        ("case{}/image.npy", "labels.npy"),
        ("test_data_set_{}/input_0.pb", "test_data_set_{}/output_0.pb"),
    ],
)
def test_answers_of_the_inputs_own_shape_are_left_out_with_one_warning(inputs, others):
    write(inputs, STACK)
    write(others, -STACK)
    samples = load_samples(".", IMAGE, outputs=["depth_map", "2"])
    assert samples.digest == load_samples(STACK, IMAGE).digest
    (warning,) = samples.warnings
    assert any(f"'{part}'" in warning for part in Path(others.format(0)).parts)


def test_series_that_could_each_be_the_input_are_named():
    write("noisy_{}.npy", STACK)
    write("clean_{}.npy", STACK)
    with pytest.raises(SampleError, match=r"'clean_0.npy', 'noisy_0.npy' could be the input 'x'"):
        load_samples(".", IMAGE)
    assert same(sorted(Path().glob("noisy*")), STACK, IMAGE)


def test_ordinary_names_and_the_models_own_are_no_answers():
    for name, sample in zip(("cat", "golden_retriever", "outdoors_1", "zebra_2"), STACK, strict=True):
        np.save(name, sample)
    assert same(".", STACK, IMAGE)
    write("own/labels_{}.npy", STACK)
    assert load_samples("own", [spec("labels", (1, 2, 3))]).warnings == ()
    assert "named like outputs" in load_samples("own", IMAGE).warnings[0]


@pytest.mark.parametrize("stray", ["mean.npy", "names.npy", "meta.json"])
def test_a_stray_file_hides_no_subfolder(stray):
    write("{}/ids.npy", values_of("ids"))
    write("{}/mask.npy", values_of("mask"))
    write("{}/weights.npy", values_of("mask"))
    if stray == "meta.json":
        Path(stray).write_text('{"classes": 3}')
    else:
        np.save(stray, np.array(["cat", None] if stray == "names.npy" else [0.5]))
    assert same(".", PAIRS, TEXT)
    assert f"'{stray}', 'weights.npy'" in load_samples(".", TEXT).warnings[0]
    Path("2/mask.npy").write_bytes(b"")
    with pytest.raises(SampleError, match=r"mask.npy' is empty"):
        load_samples(".", TEXT)


def test_files_and_subfolders_are_both_read_if_both_hold_samples():
    write("first.npy", STACK[:1])
    write("statistics/mean.npy", [np.zeros(3)])
    assert same(".", STACK[:1], IMAGE)
    Path("statistics/mean.npy").unlink()
    write("more{}/x.npy", STACK[1:])
    assert same(".", STACK, IMAGE)
    assert "both from 'first.npy'" in load_samples(".", IMAGE).warnings[0]


@pytest.mark.parametrize(
    ("ids", "mask", "named"),
    [
        ("test_data_set_{}/input_0.pb", "test_data_set_{}/input_1.pb", False),
        ("test_data_set_{}/input_1.pb", "test_data_set_{}/input_0.pb", True),
        ("{}/input_0.npy", "{}/input_1.npy", False),
        ("ids_{}.npy", "mask_{}.npy", False),
        ("ids/{}.npy", "mask/{}.npy", False),
    ],
)
def test_layouts_for_several_inputs(ids, mask, named):
    write(ids, values_of("ids"), "ids" * named)
    write(mask, values_of("mask"), "mask" * named)
    write(str(Path(ids).with_name("output_0.pb")), values_of("ids"))
    assert same(".", PAIRS, TEXT)


def test_safetensors():
    for number, pair in enumerate(PAIRS):
        save_file(pair | {"labels": np.zeros(1)}, f"{number}.safetensors")
    assert same(".", PAIRS, TEXT)
    save_file({"x": STACK.astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))}, "bf16.safetensors")
    assert same("bf16.safetensors", STACK, IMAGE)


def test_a_tensor_cannot_point_at_another_file():
    STACK[0].tofile("secret")
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=(1, 2, 3), data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="secret")
    Path("x.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(SampleError, match="keeps its values in another file"):
        load_samples("x.pb", IMAGE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.pb", "x.safetensors"])
def test_damage_is_named_and_never_a_crash(name):
    write("x.pb", STACK[:1], "x")
    save_file({"x": STACK[0]}, "x.safetensors")
    content = Path(name).read_bytes()
    for length in range(len(content)):
        Path(name).write_bytes(content[:length])
        with pytest.raises(SampleError, match=name):
            load_samples(name, IMAGE)
    for place in range(len(content)):
        for bits in (0x01, 0x08, 0x55, 0x80):
            Path(name).write_bytes(content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :])
            try:
                assert load_samples(name, IMAGE).items[0]["x"].shape == (1, 2, 3)
            except SampleError as error:
                assert name in str(error)


def test_a_model_zoo_folder_gives_the_plan_of_the_clean_samples():
    model, sample = broken_norm()
    onnx.save(model, "model.onnx")
    write("test_data_set_{}/input_0.pb", [sample["x"]])
    write("test_data_set_{}/output_0.pb", [sample["x"] * 9])
    clean, zoo = (find_culprit_layers("model.onnx", given, backend="emulator") for given in (sample, "."))
    assert (names(zoo), zoo.plan.error_after) == (names(clean), clean.plan.error_after)


def loader(word):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (text,) = (block for block in blocks if word in block)
    Path("loader.py").write_text(text)
    return "loader.py"


def test_the_manuals_loader_for_images():
    image = pytest.importorskip("PIL.Image")
    Path("images").mkdir()
    image.new("L", (50, 30), 255).save("images/grey.png")
    image.new("RGBA", (9, 400), (255, 0, 0, 255)).save("images/red.png")
    grey, red = load_samples(loader("PIL"), [spec("pixel_values", (1, 3, 224, 224))]).items
    np.testing.assert_allclose(grey["pixel_values"][0, :, 0, 0], [2.249, 2.429, 2.64], atol=1e-3)
    np.testing.assert_allclose(red["pixel_values"][0, :, 0, 0], [2.249, -2.036, -1.804], atol=1e-3)


def test_the_manuals_loader_for_text():
    pytest.importorskip("transformers")
    Path("model-folder").mkdir()
    Path("model-folder/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    Path("model-folder/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    Path("texts.txt").write_text("a b a\né\n", encoding="utf-8")
    inputs = [spec(name, ("batch", "length"), np.int64) for name in ("input_ids", "attention_mask")]
    items = load_samples(loader("Tokenizer"), inputs).items
    assert [item["input_ids"].tolist() for item in items] == [[[2, 5, 6, 5, 3]], [[2, 1, 3]]]


def test_a_tensor_that_holds_an_outputs_name_is_left_out():
    write("a{}.pb", STACK, IMAGE[0].name)
    write("b{}.pb", -STACK, "depth_map")
    assert load_samples(".", IMAGE, outputs=["depth_map"]).digest == load_samples(STACK, IMAGE).digest


@pytest.mark.parametrize(("first", "second"), [("lr/{}.npy", "hr/{}.npy"), ("{}/left.npy", "{}/right.npy")])
def test_files_that_pair_up_across_folders_are_named(first, second):
    write(first, STACK)
    write(second, -STACK)
    (warning,) = load_samples(".", IMAGE).warnings
    assert all(f"'{pattern.format(0)}'" in warning for pattern in (first, second))


@pytest.mark.parametrize("is_output", [True, False])
def test_an_output_among_the_samples_is_known_by_its_values(is_output):
    g, x = Builder(), normal(4, 8)
    model = g.model(g.op("Tanh", "act", g.input("x", [4, 8])))
    np.save("cat.npy", x)
    np.save("dog.npy", np.tanh(x if is_output else -x))
    warnings = find_culprit_layers(model, ".", backend="emulator").warnings
    expected = ["Sample 1 is the model's own output 'act_out' for sample 0"]
    assert [warning.partition(",")[0] for warning in warnings] == expected * is_output
