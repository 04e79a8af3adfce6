"""Telling a folder's inputs from the labels and expected outputs that lie beside them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from precbisect.errors import SampleError
from precbisect.signature import TensorSpec
from precbisect.spelling import quoted

RAW = (".bin", ".dat", ".raw")
# Files that hold one array, and those that hold several by name.
BARE = (".npy", ".pb", *RAW)
ARRAYS = (*BARE, ".npz", ".safetensors")

# A name that starts or ends with one of these is no input's.
_ANSWER = r"(out|output|label|expected|logit|prediction|ground truth|groundtruth|gt)s?"
# These are also ordinary words, as in golden_retriever.npy, so they count only at the end.
_LAST_WORD = r"(y|target|golden|ref|reference|result|pred|truth|score|prob|class|classe)s?"
_SPLIT = r"(test|train|val|valid|eval|true|onnx|ort|torch|fp|data|sample)"
_IS_ANSWER = re.compile(rf"{_ANSWER}( .*)?|.* {_ANSWER}|(.* )?{_LAST_WORD}( {_SPLIT})*")
_IS_INPUT = re.compile(rf"inputs?( .*)?|.* inputs?|({_SPLIT} )*(in|x)( {_SPLIT})*")


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """Sort 2 before 10, so that a sample's index is the one that its name suggests."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _title(path: Path) -> str:
    return path.stem if path.suffix.lower() in (*ARRAYS, ".json") else path.name


def _words(path: Path) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", _title(path).lower()))


def _numbers(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", _title(path))))


def _is_named(path: Path, name: str) -> bool:
    """Whether it has this name, with or without a sample's number before or after."""
    return bool(re.fullmatch(rf"(\d+[-_. ])?{re.escape(name)}([-_. ]?\d+)?", _title(path)))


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
        named = any(_is_named(path, name) for name in self.outputs if not name.isdecimal())
        return named or bool(_IS_ANSWER.fullmatch(_words(path)))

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

    def _refuse_pairs(self, files: Sequence[Path]) -> None:
        """Series that are numbered alike belong together, as a_0 with b_0, so only one holds the inputs."""
        series: defaultdict[str, list[Path]] = defaultdict(list)
        for file in filter(_numbers, files):
            series[_words(file)].append(file)
        if len(series) > 1 and len({tuple(map(_numbers, each)) for each in series.values()}) == 1:
            raise SampleError(
                f"In '{files[0].parent}', any of {quoted(each[0].name for each in series.values())} could be "
                f"the input '{self.inputs[0].name}', and the rest its labels or outputs. Start the inputs' "
                "file names with 'input_', or pass those files one by one."
            )
