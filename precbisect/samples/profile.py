"""A model's dynamic dimensions, the bounds that the user gave them, and whether samples lie within."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precbisect.common.signature import Profile, Shape, Tensors, TensorSpec, is_anonymous
from precbisect.errors import SampleError
from precbisect.samples.shapes import fixed, parse_shapes

# A symbol, which is one size wherever it occurs, or else an input's name and axis.
Dimension = str | tuple[str, int]
Sizes = dict[Dimension, int]
BOUNDS = ("min", "opt", "max")


class Given(NamedTuple):
    """The sizes that the user set. A size given for a symbol holds for every input that has it."""

    min: Sizes
    opt: Sizes
    max: Sizes
    ranks: dict[str, int]

    def clip(self, dimension: Dimension, size: int) -> int:
        size = max(size, self.min.get(dimension, 0))
        return min(size, self.max.get(dimension, size))

    def axes(self, spec: TensorSpec) -> list[int | Dimension]:
        return dimensions(spec, self.ranks.get(spec.name, 0))

    def shapes(self, spec: TensorSpec) -> list[Shape]:
        """The shapes that are wholly known for this input: opt, max, then min."""
        if spec.shape is None and spec.name not in self.ranks:
            return []
        dynamic = {axis for axis in self.axes(spec) if not isinstance(axis, int)}
        bounds = (self.opt, self.max, self.min)
        return [shape_at(self.axes(spec), sizes) for sizes in bounds if dynamic <= sizes.keys()]


def shape_at(axes: Sequence[int | Dimension], sizes: Sizes) -> Shape:
    return tuple(axis if isinstance(axis, int) else sizes[axis] for axis in axes)


def dimensions(spec: TensorSpec, rank: int) -> list[int | Dimension]:
    """Each axis as a fixed size or a dynamic dimension. `rank` serves where the model states none."""
    axes: list[int | Dimension] = []
    for axis, declared in enumerate((None,) * rank if spec.shape is None else spec.shape):
        if (size := fixed(declared)) is not None:
            axes.append(size)
        elif isinstance(declared, str) and not is_anonymous(declared):
            axes.append(declared)
        else:
            axes.append((spec.name, axis))
    return axes


def sizes_of(shapes: Mapping[str, Shape], inputs: Sequence[TensorSpec], subject: str) -> Sizes:
    """The size of each dynamic dimension in one set of shapes."""
    found: dict[Dimension, tuple[int, str]] = {}
    for spec in inputs:
        if (shape := shapes.get(spec.name)) is None:
            continue
        for axis, size in zip(dimensions(spec, len(shape)), shape, strict=True):
            if not isinstance(axis, int) and (first := found.setdefault(axis, (size, spec.name)))[0] != size:
                raise SampleError(
                    f"{subject}: the dimension '{axis}' is {first[0]} in input '{first[1]}' and {size} in "
                    f"'{spec.name}'. Make them equal, or export the model with a name for each."
                )
    return {axis: size for axis, (size, _) in found.items()}


def given_sizes(bounds: Sequence[Mapping[str, Shape]], inputs: Sequence[TensorSpec]) -> Given:
    """Check the min, opt and max shapes against the model and one another."""
    checked = [parse_shapes(shapes, inputs) for shapes in bounds]
    ranks: dict[str, int] = {}
    for name, shape in (pair for shapes in checked for pair in shapes.items()):
        if ranks.setdefault(name, len(shape)) != len(shape):
            raise SampleError(f"The min, opt and max shapes of input '{name}' differ in rank. Give one rank.")
    sizes = [sizes_of(s, inputs, f"The {bound} shapes") for bound, s in zip(BOUNDS, checked, strict=True)]
    for low, high in ((0, 1), (1, 2), (0, 2)):
        for axis, size in sizes[low].items():
            if size > sizes[high].get(axis, size):
                raise SampleError(
                    f"For {_spell(axis)}, the {BOUNDS[low]} shape has {size} and the {BOUNDS[high]} shape "
                    f"{sizes[high][axis]}. Keep min <= opt <= max."
                )
    return Given(sizes[0], sizes[1], sizes[2], ranks)


def require_inside(sample: Tensors, inputs: Sequence[TensorSpec], given: Given, subject: str) -> None:
    shapes = {name: array.shape for name, array in sample.items()}
    for axis, size in sizes_of(shapes, inputs, subject).items():
        if (nearest := given.clip(axis, size)) != size:
            bound = "min" if size < nearest else "max"
            name = next(s.name for s in inputs if axis in dimensions(s, len(shapes[s.name])))
            raise SampleError(
                f"{subject}: input '{name}' has shape {shapes[name]}, outside the profile, whose {bound} for "
                f"{_spell(axis)} is {nearest}. Widen --{bound}-shapes, or reshape or drop the sample."
            )


def outside(sample: Tensors, profile: Profile) -> str | None:
    """The first input whose shape the profile does not take."""
    for name, limits in profile.items():
        if name in sample:
            shape = sample[name].shape
            bounds = zip(limits.min, shape, limits.max, strict=False)
            if len(shape) != len(limits.min) or any(not low <= size <= high for low, size, high in bounds):
                return name
    return None


def require_in_profile(samples: Sequence[Tensors], profile: Profile, engine: str) -> None:
    """Refuse samples that an engine which is already built cannot take. `engine` names it in the error."""
    for number, sample in enumerate(samples, start=1):
        if (name := outside(sample, profile)) is not None:
            raise SampleError(
                f"In sample {number}, input '{name}' has shape {sample[name].shape}, outside the profile of "
                f"{engine}: {profile[name].min} to {profile[name].max}. Build it again with wider "
                "--min-shapes or --max-shapes, or reshape or drop the sample."
            )


def _spell(axis: Dimension) -> str:
    return f"the dimension '{axis}'" if isinstance(axis, str) else f"axis {axis[1]} of '{axis[0]}'"
