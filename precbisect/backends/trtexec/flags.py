"""A build in trtexec's words."""

from collections.abc import Iterable, Iterator, Mapping

from precbisect.backends.trtexec.layers import LIST_BYTES, Layers, as_list
from precbisect.common.signature import Profile, Shape
from precbisect.plan.schema import BuildOptions


class Unwritable(Exception):
    """No flag can say this. The message gives the fact; the fix depends on who asked."""


def by_input(flag: str, values: Mapping[str, str]) -> list[str]:
    """The flag with a value for each of these inputs, or nothing if there are none."""
    if unwritable := [name for name in values if set(name) & set(",'\0")]:
        # Renaming it would change the engine's interface.
        raise Unwritable(
            f"trtexec cannot name the input {unwritable[0]!r}: it cannot hold a comma or a single quote in a "
            "name."
        )
    return [f"{flag}={as_list(values)}"] if values else []


def shape_flag(flag: str, shapes: Mapping[str, Shape]) -> list[str]:
    return by_input(flag, {name: "x".join(map(str, shape)) for name, shape in shapes.items() if shape})


def precision_flags(layers: Layers, has_int8: bool = False) -> Iterator[str]:
    yield "--fp16"
    if has_int8:
        yield "--int8"
    lists = {"--layerPrecisions": layers.precisions, "--layerOutputTypes": layers.output_types}
    if any(lists.values()):
        yield f"--precisionConstraints={'prefer' if has_int8 else 'obey'}"
    for flag, types in lists.items():
        listed = as_list(types)
        if len(listed.encode()) > LIST_BYTES:
            raise Unwritable(
                f"{flag} would list {len(types):,} layers, which is more than one argument of 128 KiB holds."
            )
        if listed:
            yield f"{flag}={listed}"


def setting_flags(options: BuildOptions, ranges: Profile, default_sources: Iterable[str]) -> Iterator[str]:
    """`ranges` has the shapes of dynamic inputs, and the values of inputs that are shapes."""
    if not options.tf32:
        yield "--noTF32"
    for end in ("min", "opt", "max"):
        yield from shape_flag(f"--{end}Shapes", {name: getattr(ends, end) for name, ends in ranges.items()})
    if options.workspace_mib is not None:
        # A bare number is MiB in every version, whereas the suffixes differ.
        yield f"--memPoolSize=workspace:{options.workspace_mib}"
    if options.optimization_level is not None:
        yield f"--builderOptimizationLevel={options.optimization_level}"
    if (kept := options.tactic_sources) is not None:
        # The flag lists changes to the default, not the whole set.
        changes = [
            *(f"+{name}" for name in kept),
            *(f"-{name}" for name in default_sources if name not in kept),
        ]
        yield f"--tacticSources={','.join(changes)}"
