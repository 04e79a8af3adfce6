import base64
import io
import json
import pickle
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from polygraphy.json import to_json
from safetensors.numpy import save_file

from precbisect.errors import SampleError
from precbisect.samples import limits, load_samples
from tests.helpers.samples import IDS, IMAGE, PAIRS, STACK, TEXT, same, spec


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "données, v2").mkdir()
    monkeypatch.chdir(folder)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def test_files_for_one_input():
    np.save("stack.npy", np.asfortranarray(STACK.astype(np.float64)))
    np.savez("bare.npz", *STACK)
    np.savez_compressed("named.npz", x=STACK)
    Path("lists.json").write_text(json.dumps([{"x": sample.tolist()} for sample in STACK]), "utf-8-sig")
    for name in ("stack.npy", "bare.npz", "named.npz", "lists.json"):
        for source in (name, [name], Path(name).resolve(), f"x:{Path(name).resolve()}", {"x": Path(name)}):
            assert same(source, STACK, IMAGE), source


def test_a_folder_is_read_in_numeric_order_and_only_its_data():
    for number, sample in zip((1, 2, 10, 11), STACK, strict=True):
        np.save(f"échantillon {number}.npy", sample)
    for stray in ("._échantillon 1.npy", "notes.txt", "meta.json", "make.py"):
        Path(stray).write_text("stray")
    assert same(".", STACK, IMAGE)


def test_files_for_each_input_make_samples_together():
    np.save("ids.npy", IDS.astype(np.int32))
    np.save("mask.npy", IDS % 2 == 1)
    for source in (
        ["mask:mask.npy", "ids:ids.npy"],
        "ids:ids.npy,'mask':mask.npy",
        ["ids.npy", "mask.npy"],
        {"ids": "ids.npy", "mask": "mask.npy"},
        ".",
    ):
        assert same(source, PAIRS, TEXT), source
    with pytest.raises(SampleError, match="lacks the input 'mask'"):
        load_samples("ids:ids.npy", TEXT)
    with pytest.raises(SampleError, match=r"6 for 'ids'.*3 for 'mask'"):
        load_samples(["ids:ids.npy", "ids:ids.npy", "mask:mask.npy"], TEXT)


def test_raw_files():
    STACK[1].tofile("x.dat")
    assert same("x.dat", STACK[1], IMAGE)
    assert same("'in:0':x.dat", STACK[1], [spec("in:0", (1, 2, 3))])
    guessed = load_samples("x.dat", [spec("x", ("n", 3))])
    assert guessed.items[0]["x"].tolist() == STACK[1, 0].tolist()
    assert "taken to be float32" in guessed.warnings[0]
    for index, pair in enumerate(PAIRS):
        Path(f"blobs/{index}").mkdir(parents=True)
        for name, array in pair.items():
            array.tofile(f"blobs/{index}/{name}.bin")
    assert same("blobs", PAIRS, TEXT, opt_shapes={"ids": (1, 4)})
    with pytest.raises(SampleError, match="--opt-shapes"):
        load_samples("blobs", TEXT)


def test_polygraphy_json():
    Path("all.json").write_text(to_json(PAIRS))
    assert same("all.json", PAIRS, TEXT)
    Path("each").mkdir()
    for index, pair in enumerate(PAIRS):
        Path(f"each/{index:010}.json").write_text(to_json(pair))
    assert same("each", PAIRS, TEXT)


def test_data_loader_scripts():
    Path("beside_the_loader.py").write_text("import numpy\nSTACK = numpy.arange(24).reshape(4, 1, 2, 3)")
    Path("loader.py").write_text(
        "def load_data():\n"
        "    from beside_the_loader import STACK\n"
        "    yield from ({'x': sample} for sample in STACK)\n"
        "def first():\n"
        "    return next(load_data())\n"
    )
    before = list(sys.path)
    assert same("loader.py", STACK, IMAGE)
    assert same("loader.py:first", STACK[0], IMAGE)
    assert sys.path == before


def lying_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(8)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", content)
    return buffer.getvalue()


def polygraphy(kind, field, content):
    return json.dumps([{"x": {field: base64.b64encode(content).decode(), "polygraphy_class": kind}}]).encode()


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


OBJECTS = saved(np.save, np.array([Tripwire()]))
BAD_FILES = {
    "empty.npy": (b"", "is empty"),
    "lfs.npz": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "cut.npy": (saved(np.save, STACK)[:-5], "truncated"),
    "cut.npz": (saved(np.savez, x=STACK)[:-30], "not a valid .npz"),
    "text.npy": (b"1, 2, 3, 4, 5", "not a valid .npy"),
    "lying.npy": (lying_header(), "truncated"),
    "lying.npz": (zipped(lying_header()), "truncated"),
    "lying.json": (polygraphy("ndarray", "array", lying_header()), "truncated"),
    "objects.npy": (OBJECTS, "pickled"),
    "objects.npz": (zipped(OBJECTS), "pickled"),
    "objects.json": (polygraphy("ndarray", "array", OBJECTS), "pickled"),
    "torch.json": (polygraphy("Tensor", "tensor", pickle.dumps(Tripwire())), "pickled"),
    "renamed.npy": (pickle.dumps(Tripwire()), "pickled"),
    "inputs.pkl": (pickle.dumps(Tripwire()), "is a pickle"),
    "outputs.json": (polygraphy("RunResults", "lst", b""), "--save-inputs"),
    "cut.json": (b'[{"x": ', "not a valid JSON"),
    "none.json": (b"[]", "no samples"),
    "none.npz": (saved(np.savez), "no arrays"),
    "double.bin": (STACK[0].astype(np.float64).tobytes(), "has 48 bytes.*needs 24 bytes"),
    "cat.jpg": (b"\xff\xd8", "Pass .npy, .npz"),
    "nameless.py": (b"", "no function 'load_data'"),
    "exits.py": (b"raise SystemExit(0)", "raised SystemExit"),
    "raises.py": (b"def load_data():\n    yield 1 / 0", "raised ZeroDivisionError"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named(name):
    content, message = BAD_FILES[name]
    Path(name).write_bytes(content)
    with pytest.raises(SampleError, match=message) as caught:
        load_samples(name, IMAGE)
    assert name in str(caught.value)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone.npy", "does not exist"),
        ("y:gone.npy", "the inputs are 'x'"),
        ("", "does not exist"),
        (".", "holds no"),
    ],
)
def test_missing_files(source, message):
    with pytest.raises(SampleError, match=message):
        load_samples(source, IMAGE)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez_compressed)])
def test_a_damaged_byte_is_never_a_crash(name, save):
    content = saved(save, STACK)
    refused = 0
    for place in range(len(content)):
        Path(name).write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            load_samples(name, IMAGE)
        except SampleError:
            refused += 1
    assert refused > 100


SAVERS = {
    "x.npy": np.save,
    "x.npz": lambda name, values: np.savez_compressed(name, x=values),
    "x.safetensors": lambda name, values: save_file({"x": values}, name),
    "x.bin": lambda name, values: values.tofile(name),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("limit", "words"), [("MAX_SAMPLE_BYTES", "one sample"), ("MAX_TOTAL_BYTES", "take")]
)
def test_a_file_over_a_limit_is_refused_before_it_is_loaded(name, limit, words, monkeypatch):
    values = np.zeros(1 << 21, np.float32)
    SAVERS[name](name, values)
    # The file itself is under the total, and goes past it only with the one before.
    np.save("small.npy", values[:4096])
    monkeypatch.setattr(limits, limit, values.nbytes + (1024 if words == "take" else -1))
    tracemalloc.start()
    try:
        with pytest.raises(SampleError, match=f"'{name}' .*{words}"):
            load_samples(["small.npy", name], [spec("x", ("n",))])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4


def test_a_stack_is_held_to_the_limit_sample_by_sample(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", STACK[0].nbytes)
    np.save("stack.npy", STACK.astype(np.float64))
    assert same("stack.npy", STACK, IMAGE)
