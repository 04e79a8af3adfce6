"""Shapes as trtexec and Polygraphy spell them, and whether a shape fits an input."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from precbisect.common.signature import Shape, TensorSpec
from precbisect.common.spelling import listed, quoted
from precbisect.errors import SampleError

_SHAPE = r"(?P<shape>\[\s*(?:\d{1,18}\s*,\s*)*\d{0,18}\s*\]|\d{1,18}(?:[xX]\d{1,18})*|scalar)"
_SPELLING = "Write it like 'ids:1x128,mask:1x128' or 'ids:[1,128] mask:[1,128]', with every size given"


def parse_shapes(
    specs: Sequence[str] | str | Mapping[str, Sequence[int]] | None, inputs: Sequence[TensorSpec]
) -> dict[str, Shape]:
    """The shape given for each input that `specs` names, checked against the model."""
    if specs is None:
        return {}
    pairs: Iterable[tuple[str, Shape]]
    if isinstance(specs, Mapping):
        pairs = ((name, _sizes(name, sizes)) for name, sizes in specs.items())
    else:
        texts = [specs] if isinstance(specs, str) or not isinstance(specs, Sequence) else specs
        if not all(isinstance(text, str) for text in texts):
            raise SampleError(f"The shapes {specs!r} name no input. {_SPELLING}, or pass a dict by name.")
        pairs = (pair for text in texts for pair in _entries(text.strip(), inputs))
    shapes: dict[str, Shape] = {}
    for pattern, shape in pairs:
        for spec in _named(pattern, inputs):
            if not fits(shape, spec):
                raise SampleError(
                    f"The shape {shape} is given for input '{spec.name}'; the model takes {describe(spec)}. "
                    "Give every dimension, and change only the dynamic ones."
                )
            if shapes.setdefault(spec.name, shape) != shape:
                raise SampleError(
                    f"Input '{spec.name}' is given the shapes {shapes[spec.name]} and {shape}. Keep one."
                )
    return shapes


def fixed(dimension: int | str | None) -> int | None:
    """The size of a static dimension. Some exporters write -1 for a dynamic one."""
    return dimension if isinstance(dimension, int) and dimension >= 0 else None


def fits(shape: Shape, spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        fixed(dimension) in (None, size) for size, dimension in zip(shape, spec.shape, strict=True)
    )


def describe(spec: TensorSpec) -> str:
    if spec.shape is None:
        return "any shape"
    return "(" + ", ".join("?" if dimension is None else str(dimension) for dimension in spec.shape) + ")"


def spell_shapes(shapes: Mapping[str, Shape]) -> str:
    return listed((f"'{name}' {shape}" for name, shape in shapes.items()), 4) or "none"


def name_pattern(inputs: Sequence[TensorSpec]) -> str:
    """A regular expression for any input's name, bare or in trtexec's quotes; the longest wins."""
    names = sorted((spec.name for spec in inputs), key=len, reverse=True)
    return "|".join(re.escape(quote + name + quote) for name in names for quote in ("", "'", '"')) or "(?!)"


def unquote(name: str, inputs: Sequence[TensorSpec]) -> str:
    in_quotes = len(name) > 1 and name[0] == name[-1] and name[0] in "'\""
    return name[1:-1] if in_quotes and all(spec.name != name for spec in inputs) else name


def _entries(text: str, inputs: Sequence[TensorSpec]) -> Iterator[tuple[str, Shape]]:
    if len(inputs) == 1 and re.fullmatch(_SHAPE, text):
        text = f"{inputs[0].name}:{text}"
    entry = re.compile(rf"(?P<name>{name_pattern(inputs)}|'[^']*'|[^,]+?):\s*{_SHAPE}(?:[,\s]+|$)")
    position = 0
    while position < len(text) or not text:
        if not (found := entry.match(text, position)):
            raise SampleError(f"Cannot read the shape '{text[position:]}'. {_SPELLING}.")
        yield unquote(found["name"], inputs), tuple(map(int, re.findall(r"\d+", found["shape"])))
        position = found.end()


def _sizes(name: str, sizes: Sequence[int]) -> Shape:
    message = f"The shape for input '{name}' is {sizes!r}. Give whole numbers from 0 up, like (1, 128)."
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError as error:
        raise SampleError(message) from error
    if min(shape, default=0) < 0:
        raise SampleError(message)
    return shape


def _named(pattern: str, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    # trtexec allows one * in a name.
    wildcard = re.compile(re.escape(str(pattern)).replace(r"\*", ".*", 1))
    found = [spec for spec in inputs if spec.name == pattern]
    if not (found := found or [spec for spec in inputs if wildcard.fullmatch(spec.name)]):
        raise SampleError(
            f"A shape is given for '{pattern}', but the model's inputs are "
            f"{quoted(spec.name for spec in inputs)}. Use one of these."
        )
    return found
