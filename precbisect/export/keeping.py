"""Telling the files that precbisect wrote to a folder from the user's, and keeping the user's."""

import json
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from precbisect.common.files import sha256_of, staging_folder, write_file, writing
from precbisect.common.spelling import quoted

WORK_FOLDER = ".precbisect"
_RECORD = Path(WORK_FOLDER, "written.json")


def keep_users_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Before these files are replaced, copy aside those that are not as precbisect left them.

    Return a warning that says where they went, if any did.
    """
    recorded = _recorded(folder)
    with writing(folder):
        # A model names its data file, so the two are kept together and under their own names.
        groups = (_with_data(folder, name) for name in dict.fromkeys(names))
        changed = (g for g in groups if any(recorded.get(file.name) != sha256_of(file) for file in g))
        if not (files := [file for group in changed for file in group]):
            return []
        kept = next(path for n in count(1) if not (path := folder / f"precbisect-kept-{n}").exists())
        with staging_folder(folder) as draft:
            for file in files:
                shutil.copy2(file, draft)
            draft.rename(kept)
    listed = quoted(file.name for file in files)
    return [f"Kept a copy of {listed} in '{kept}': edited, or not known to be from precbisect."]


def record_written(folder: Path, names: Iterable[str]) -> None:
    """Until this has run, the new files pass for the user's, which costs a copy and loses nothing."""
    with writing(folder):
        written = {file.name: sha256_of(file) for name in names for file in _with_data(folder, name)}
    write_file(folder / _RECORD, json.dumps(_recorded(folder) | written))


def _with_data(folder: Path, name: str) -> list[Path]:
    return [file for file in (folder / name, folder / f"{name}.data") if file.is_file()]


def _recorded(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
