"""Telling a folder's inputs from the labels and expected outputs that lie beside them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from precbisect.common.signature import TensorSpec
from precbisect.common.spelling import quoted
from precbisect.errors import SampleError
from precbisect.samples.formats import read_tensor_proto

RAW = (".bin", ".dat", ".raw")
# Files that hold one array, and those that hold several by name.
BARE = (".npy", ".pb", *RAW)
ARRAYS = (*BARE, ".npz", ".safetensors")

# A name that starts or ends with one of these is no input's.
_ANSWER = r"(out|output|label|expected|logit|prediction|ground truth|groundtruth|gt)s?"
# These are also ordinary words, as in golden_retriever.npy, so they count only at the end.
_LAST_WORD = r"(y|target|golden|ref|reference|result|pred|truth|score|prob|class|classe)s?"
_SPLIT = r"(test|train|val|valid|eval|true|onnx|ort|torch|fp|data|sample)"
_IS_ANSWER = re.compile(rf"{_ANSWER}( .*)?|.* {_ANSWER}( {_SPLIT})*|(.* )?{_LAST_WORD}( {_SPLIT})*")
_IS_INPUT = re.compile(rf"inputs?( .*)?|.* inputs?|({_SPLIT} )*(in|x)( {_SPLIT})*")


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """Sort 2 before 10, so that a sample's index is the one that its name suggests."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _title(path: Path) -> str:
    return path.stem if path.suffix.lower() in (*ARRAYS, ".json") else path.name


def _words(path: Path) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _title(path))
    return " ".join(re.findall(r"[^\W\d_]+", spaced.lower()))


def _numbers(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", _title(path))))


def _is_named(path: Path, name: str) -> bool:
    """Whether it has this name, with or without a sample's number before or after."""
    return bool(re.fullmatch(rf"(\d+[-_. ])?{re.escape(name)}([-_. ]?\d+)?", _title(path)))


def paired_series(files: Sequence[Path], *, across_folders: bool = False) -> list[Path]:
    """The first file of each series, if they are numbered alike and so belong together, as a_0 with b_0."""
    series: defaultdict[tuple[str, ...], dict[Path, tuple[tuple[int, ...], ...]]] = defaultdict(dict)
    for file in files:
        parts = (file.parent, file) if across_folders else (file,)
        if any(numbers := tuple(map(_numbers, parts))):
            series[tuple(map(_words, parts))][file] = numbers
    is_paired = len(series) > 1 and len({tuple(each.values()) for each in series.values()}) == 1
    return [next(iter(each)) for each in series.values()] if is_paired else []


@dataclass(frozen=True)
class Names:
    """What the names of files and folders say, given those of the model's inputs and outputs."""

    inputs: Sequence[TensorSpec]
    outputs: Collection[str]

    def input_of(self, path: Path) -> TensorSpec | None:
        named = (spec for spec in self.inputs if _is_named(path, spec.name))
        return max(named, key=lambda spec: len(spec.name), default=None)

    def is_answer(self, path: Path) -> bool:
        if self.input_of(path):
            return False
        # Exporters also name outputs "1" or "495", as people do their samples.
        names = [name for name in self.outputs if not name.isdecimal()]
        if any(_is_named(path, name) or _title(path).endswith(f"_{name}") for name in names):
            return True
        if _IS_ANSWER.fullmatch(_words(path)):
            return True
        return path.suffix.lower() == ".pb" and path.is_file() and read_tensor_proto(path)[0] in names

    def by_position(self, files: Sequence[Path]) -> list[TensorSpec] | None:
        """The input of each file, if they are input_0, input_1 and so on, one for each of several."""
        numbered = [_title(file) for file in files] == [f"input_{at}" for at in range(len(self.inputs))]
        if numbered and len(files) > 1 and all(file.suffix.lower() in BARE for file in files):
            named = [self.input_of(file) for file in files]
            if set(named) != set(self.inputs):
                return list(self.inputs)
        return None

    def without_answers(self, entries: Sequence[Path]) -> list[Path]:
        """Where nothing else is there, the names mislead."""
        return [entry for entry in entries if not self.is_answer(entry)] or list(entries)

    def input_files(self, files: Sequence[Path]) -> list[Path]:
        """Leave out the bare arrays that lie beside those which are plainly the inputs."""
        bare = [file for file in files if file.suffix.lower() in BARE]
        plain = [file for file in bare if self.input_of(file)]
        if len(self.inputs) == 1 or not plain or all(_words(file) == "input" for file in plain):
            plain += [file for file in bare if _IS_INPUT.fullmatch(_words(file))]
        if plain or (len(self.inputs) > 1 and len(bare) < len(files)):
            others = set(bare) - set(plain)
            return [file for file in files if file not in others]
        if len(self.inputs) == 1:
            self._refuse_pairs(bare)
        return list(files)

    def input_folders(self, folders: Sequence[Path]) -> list[Path]:
        """A lone folder that is plainly the inputs' leaves no place for those beside it."""
        plain = [inner for inner in folders if _IS_INPUT.fullmatch(_words(inner))]
        return plain if len(plain) == 1 and not _numbers(plain[0]) else list(folders)

    def _refuse_pairs(self, files: Sequence[Path]) -> None:
        if series := paired_series(files):
            raise SampleError(
                f"In '{files[0].parent}', any of {quoted(file.name for file in series)} could be "
                f"the input '{self.inputs[0].name}', and the rest its labels or outputs. Start the inputs' "
                "file names with 'input_', or pass those files one by one."
            )
