"""From whatever the user passed to a stream of records, each a value for every input by name."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from precbisect.common.files import reading
from precbisect.common.signature import Array, TensorSpec
from precbisect.common.spelling import quoted
from precbisect.errors import PrecbisectError, SampleError
from precbisect.samples import formats
from precbisect.samples.fit import as_array, refuse_constants, unstack, unused_names
from precbisect.samples.folders import ARRAYS, BARE, RAW, Names, natural_order, paired_series
from precbisect.samples.limits import Budget, require_count, require_room
from precbisect.samples.profile import Given
from precbisect.samples.shapes import name_pattern, unquote

_KINDS = (
    ".npy, .npz, .safetensors, ONNX's .pb, raw .bin or .dat, Polygraphy's .json, a data-loader .py, "
    "or a folder of data files"
)


class Record(NamedTuple):
    """One sample, or a stack of them, and where it came from."""

    origin: str
    values: Mapping[str, Any]


class _Columns:
    """Files that each hold one input. The nth array of every input makes the nth sample."""

    def __init__(self) -> None:
        self._arrays: dict[str, list[tuple[str, Array]]] = {}
        self._size = 0

    def add(self, spec: TensorSpec, records: Iterable[Record]) -> None:
        column = self._arrays.setdefault(spec.name, [])
        for origin, values in records:
            if spec.name not in values:
                raise SampleError(f"{origin} holds {quoted(values)}, not '{spec.name}'. Rename the array.")
            array = as_array(values[spec.name], spec, origin)
            self._size += array.nbytes
            require_room(self._size, origin)
            # A copy, since a script may fill the same buffer again.
            column += [(origin, part.copy()) for part in unstack(array, spec, origin)]
            require_count(len(column), origin)

    def records(self) -> Iterator[Record]:
        if len({len(column) for column in self._arrays.values()}) > 1:
            counts = ", ".join(f"{len(c)} for '{name}' from {c[0][0]}" for name, c in self._arrays.items())
            raise SampleError(
                f"The files hold unequal numbers of samples: {counts}. Give each input as many."
            )
        for row in zip(*self._arrays.values(), strict=True):
            origin = " with ".join(dict.fromkeys(origin for origin, _ in row))
            yield Record(origin, dict(zip(self._arrays, (array for _, array in row), strict=True)))


@dataclass(frozen=True)
class Reader:
    inputs: Sequence[TensorSpec]
    given: Given
    warnings: list[str]
    optional: Collection[str]
    names: Names
    # The names of the files and folders that were left out.
    left_out: dict[str, None] = field(default_factory=dict)
    # What the files' headers have announced so far.
    announced: Budget = field(default_factory=Budget)

    def records(self, source: object) -> Iterator[Record]:
        columns = _Columns()
        for index, item in enumerate(_items(source)):
            require_count(index + 1, "The source of samples")
            if isinstance(item, str | os.PathLike):
                yield from self._text(os.fspath(item), columns)
            elif isinstance(item, Mapping) and item and self._holds_paths(item):
                files = _Columns()
                for spec in self.inputs:
                    files.add(spec, self._path(os.fspath(item[spec.name]), spec, files))
                yield from files.records()
            else:
                yield self._record(item, f"Sample {index}", None)
        yield from columns.records()

    def _holds_paths(self, item: Mapping[str, object]) -> bool:
        return item.keys() == {spec.name for spec in self.inputs} and all(
            isinstance(item[spec.name], os.PathLike if spec.dtype.kind in "OSU" else str | os.PathLike)
            for spec in self.inputs
        )

    def _record(self, item: object, origin: str, spec: TensorSpec | None) -> Record:
        if isinstance(item, Mapping):
            return Record(origin, item)
        if isinstance(item, list | tuple) and item and _is_tensor(item[0]) and len(item[0].shape):
            if len(item) > 1:
                raise SampleError(
                    f"{origin} is a {type(item).__name__} of {len(item)} arrays without names. Pass a dict "
                    f"with the keys {quoted(spec.name for spec in self.inputs)}, and leave labels out."
                )
            item = item[0]
        return Record(origin, {(spec or self._only_input(origin)).name: item})

    def _only_input(self, origin: str) -> TensorSpec:
        if len(self.inputs) != 1:
            raise SampleError(
                f"{origin} holds an array without a name, and the model's inputs are "
                f"{quoted(spec.name for spec in self.inputs)}. Pass a dict, an .npz with these keys, "
                "or NAME:FILE for each input."
            )
        return self.inputs[0]

    def _text(self, text: str, columns: _Columns) -> Iterator[Record]:
        names = name_pattern(self.inputs)
        if _exists(text) or not re.match(rf"(?:{names}):", text):
            yield from self._path(text, None, columns)
            return
        by_name = {spec.name: spec for spec in self.inputs}
        parts = re.split(rf"(?:^|,\s*)({names}):", text)[1:]
        for name, file in zip(parts[::2], parts[1::2], strict=True):
            spec = by_name[unquote(name, self.inputs)]
            columns.add(spec, self._path(file, spec, columns))

    def _path(self, text: str, spec: TensorSpec | None, columns: _Columns) -> Iterator[Record]:
        script = None if _exists(text) else re.fullmatch(r"(.+\.py):(\w+)", text)
        # No shell expands the ~ in NAME:~/file.
        path = Path(os.path.expanduser(script[1] if script else text))  # noqa: PTH111
        if not text or not _exists(path):
            refuse_constants([name for name in self.optional if f",{name}:" in f",{text}"], f"'{text}'")
            hint = f" For NAME:FILE, the inputs are {quoted(s.name for s in self.inputs)}." * (":" in text)
            raise SampleError(f"The sample file '{text}' does not exist. Check the path.{hint}")
        if path.is_dir():
            yield from self._folder(path, spec)
        else:
            yield from self._file(path, spec, columns, script[2] if script else "load_data")

    def _folder(self, folder: Path, spec: TensorSpec | None) -> Iterator[Record]:
        files = _data_files(folder)
        folders = [entry for entry in _entries(folder) if entry.is_dir() and _data_files(entry)]
        if not (files or folders):
            raise SampleError(
                f"The folder '{folder}' holds no {', '.join(ARRAYS)} or .json file. Save the model's inputs "
                "there as arrays, or pass a loader script that does your preprocessing."
            )
        entries = self._keep(files + folders, self.names.without_answers(files + folders))
        files, folders = [e for e in entries if not e.is_dir()], [e for e in entries if e.is_dir()]
        if files and folders:
            files, folders = self._without_strays(files, folders, spec)
        yield from self._files(files, spec)
        yield from self._subfolders(folders, spec)

    def _without_strays(
        self, files: list[Path], folders: list[Path], spec: TensorSpec | None
    ) -> tuple[list[Path], list[Path]]:
        """Files beside subfolders: whichever of the two hold no samples are left out."""

        def trial() -> "Reader":
            return replace(self, warnings=[], left_out={}, announced=Budget())

        in_files = self._starts_with_sample(trial()._files(files, spec), spec)
        groups = [folders, *([inner] for inner in folders)]
        in_folders = any(self._starts_with_sample(trial()._subfolders(each, spec), spec) for each in groups)
        if in_files and in_folders:
            self.warnings.append(
                f"Samples are read both from {quoted(file.name for file in files)} and from the subfolders "
                f"beside them, {quoted(inner.name for inner in folders)}. To leave some out, name the others."
            )
            return files, folders
        # If neither does, the error should be about the larger part.
        if in_files or (not in_folders and len(files) > len(folders)):
            return self._keep(files + folders, files), []
        return [], self._keep(files + folders, folders)

    def _starts_with_sample(self, records: Iterator[Record], spec: TensorSpec | None) -> bool:
        specs = [spec] if spec else self.inputs
        try:
            origin, values = next(records)
            unused_names(values, specs, (), origin)
            for each in specs:
                unstack(as_array(values[each.name], each, origin), each, origin)
        except SampleError:
            return False
        return True

    def _keep(self, entries: Sequence[Path], kept: list[Path]) -> list[Path]:
        others = sorted(set(entries) - set(kept), key=natural_order)
        self.left_out.update(dict.fromkeys(path.name for path in others))
        return kept

    def _subfolders(self, folders: Sequence[Path], spec: TensorSpec | None) -> Iterator[Record]:
        """Each holds whole samples, or else the files of the input that it is named after."""
        by_name = {each.name: each for each in self.inputs}
        if spec is None and by_name and by_name.keys() <= {inner.name for inner in folders}:
            columns = _Columns()
            for inner in self._keep(folders, [inner for inner in folders if inner.name in by_name]):
                columns.add(by_name[inner.name], self._files(_data_files(inner), by_name[inner.name]))
            yield from columns.records()
        else:
            found: list[Path] = []
            for inner in self._keep(folders, self.names.input_folders(folders)):
                files = _data_files(inner)
                found += files
                yield from self._files(files, spec)
            fed = [file for file in found if file.name not in self.left_out]
            # Folders for each class look the same, so this is no error.
            if len(self.inputs) == 1 and (series := paired_series(fed, across_folders=True)):
                self.warnings.append(
                    f"Files such as {quoted(f'{file.parent.name}/{file.name}' for file in series)} pair up, "
                    "and all are fed as inputs. If some are labels or outputs, pass only the others."
                )

    def _files(self, found: Sequence[Path], spec: TensorSpec | None) -> Iterator[Record]:
        names = replace(self.names, inputs=[spec]) if spec else self.names
        files = self._keep(found, names.input_files(names.without_answers(found)))
        columns = _Columns()
        if specs := names.by_position(files):
            for file, placed in zip(files, self._placed(files, specs), strict=True):
                columns.add(placed, self._file(file, placed, columns))
        else:
            for file in files:
                yield from self._file(file, spec, columns)
        yield from columns.records()

    def _placed(self, files: Sequence[Path], specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
        """The input of each numbered file. The names in ONNX tensors count for more than the order."""
        by_name = {spec.name: spec for spec in specs}
        stored = [formats.read_tensor_proto(file)[0] for file in files if file.suffix.lower() == ".pb"]
        if set(stored) == by_name.keys():
            return [by_name[name] for name in stored]
        if not stored:
            self.warnings.append(
                f"The files {quoted(file.name for file in files)} are taken for the inputs "
                f"{quoted(by_name)}, in that order. If that is wrong, name each file after its input."
            )
        return specs

    def _file(
        self, path: Path, spec: TensorSpec | None, columns: _Columns, function: str = "load_data"
    ) -> Iterator[Record]:
        origin, suffix = f"'{path}'", path.suffix.lower()
        if not path.is_file():
            raise SampleError(f"{origin} is not a regular file. Save the samples to one.")
        if spec is None and suffix in BARE:
            if len(self.inputs) > 1 and (named := self._input_in(path)):
                columns.add(named, self._file(path, named, columns))
                return
            if self.names.is_answer(path):
                self.warnings.append(
                    "Files that are named like outputs or labels are fed as inputs. Check that they are."
                )
        items: Iterable[object]
        if suffix in (".npy", ".npz", ".safetensors", *RAW) or (spec is not None and not suffix):
            for record in self._numbered(self._arrays(path, spec, values=False), origin, spec):
                self._announce(record, spec)
            items = self._arrays(path, spec, values=True)
        elif suffix == ".pb":
            name, array = formats.read_tensor_proto(path)
            refuse_constants([name] if name in self.optional else [], origin)
            items = [array]
        elif suffix == ".json":
            items = formats.read_json(path)
        elif suffix == ".py":
            items = formats.run_script(path, function)
        elif suffix in (".pkl", ".pickle", ".pt", ".pth"):
            raise SampleError(
                f"{origin} is a pickle, and is never loaded, since a pickle can run code. "
                "Save the arrays with numpy.savez(file, **inputs)."
            )
        else:
            raise SampleError(f"{origin} is not a kind of sample file that can be read. Pass {_KINDS}.")
        yield from self._numbered(items, origin, spec)

    def _arrays(self, path: Path, spec: TensorSpec | None, values: bool) -> Sequence[object]:
        """The items of a file whose shapes can be known without reading its `values`."""
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return [formats.read_npy(path, values)]
        if suffix == ".npz":
            return formats.read_npz(path, values)
        if suffix == ".safetensors":
            return [formats.read_safetensors(path, values)]
        return [self._raw(path, spec or self._only_input(f"'{path}'"), values)]

    def _announce(self, record: Record, spec: TensorSpec | None) -> None:
        """Refuse what is too large or of the wrong shape before it takes any memory."""
        origin, values = record
        specs = [each for each in ([spec] if spec else self.inputs) if each.name in values]
        stacks = {each: unstack(values[each.name], each, origin) for each in specs}
        size = sum(stack[0].size * each.dtype.itemsize for each, stack in stacks.items())
        self.announced.charge_bytes(min(map(len, stacks.values()), default=0), size, origin)

    def _numbered(self, items: Iterable[object], origin: str, spec: TensorSpec | None) -> Iterator[Record]:
        index = -1
        for index, item in enumerate(items):
            yield self._record(item, f"Item {index} of {origin}" if index else origin, spec)
        if index < 0:
            raise SampleError(f"{origin} gives no samples. Put at least one in it.")

    def _input_in(self, path: Path) -> TensorSpec | None:
        stored = formats.read_tensor_proto(path)[0] if path.suffix.lower() == ".pb" else None
        return next((spec for spec in self.inputs if spec.name == stored), self.names.input_of(path))

    def _raw(self, path: Path, spec: TensorSpec, values: bool) -> Array:
        known = self.given.shapes(spec)
        array = formats.read_raw(path, spec, known, values)
        if array.shape not in known:
            self.warnings.append(
                f"Raw files for input '{spec.name}' are taken to be {spec.dtype}, and their dynamic "
                "dimension follows from their size. Data of another type would be misread."
            )
        return array


def sample_files(source: object) -> Iterator[Path]:
    """The files that samples may be read from, so that no result is written over one.

    An iterator is left alone, since looking into it would use it up.
    """
    if isinstance(source, Mapping | list | tuple) and not _is_numbers(source):
        for item in source.values() if isinstance(source, Mapping) else source:
            yield from sample_files(item)
    elif isinstance(source, str | os.PathLike):
        for path in _paths_in(os.fspath(source)):
            if path.is_dir():
                for folder in (path, *filter(Path.is_dir, _entries(path))):
                    yield from _data_files(folder)
            else:
                yield path


def _paths_in(text: str) -> list[Path]:
    """In NAME:FILE lists and SCRIPT:FUNCTION, a name or a file may itself hold colons and commas."""
    starts = [0, *(colon.end() for colon in re.finditer(":", text))]
    ends = [*(mark.start() for mark in re.finditer("[:,]", text)), len(text)]
    parts = [text] if _exists(text) else [text[a:b] for a in starts for b in ends if a < b]
    return [Path(part) for part in map(os.path.expanduser, parts) if _exists(part)]


def _items(source: Any) -> Iterator[object]:
    if isinstance(source, str | os.PathLike | Mapping) or _is_tensor(source) or _is_numbers(source):
        yield source
        return
    try:
        iterator = iter(source)
    except TypeError as error:
        raise SampleError(
            f"Cannot take samples from a {type(source).__name__}. Pass a path, a dict of arrays, an array, "
            "or an iterable of these."
        ) from error
    try:
        yield from iterator
    except PrecbisectError:
        raise
    except Exception as error:
        raise SampleError(f"The sample loader raised {type(error).__name__}: {error}. Mend it.") from error


def _is_tensor(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _is_numbers(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float)


def _exists(path: str | Path) -> bool:
    # Path.exists raises on a name that is too long, as a list of NAME:FILE can be.
    return os.path.exists(path)  # noqa: PTH110


def _entries(folder: Path) -> list[Path]:
    with reading("folder", folder, SampleError):
        shown = [e for e in folder.iterdir() if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(shown, key=natural_order)


def _data_files(folder: Path) -> list[Path]:
    """JSON beside arrays is metadata, and a script runs only when it is named."""
    entries = [entry for entry in _entries(folder) if not entry.is_dir()]
    files = [entry for entry in entries if entry.suffix.lower() in ARRAYS]
    files = files or [entry for entry in entries if entry.suffix.lower() == ".json"]
    require_count(len(files), f"The folder '{folder}'")
    return files
