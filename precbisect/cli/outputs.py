"""The folder that `find` writes to."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from precbisect.api.result import Result
from precbisect.errors import OutputError
from precbisect.files import STAGING_PREFIX, protect, require_writable, writing
from precbisect.options import Progress
from precbisect.plan import builds_engines
from precbisect.trials.cache import locked

WORK_FOLDER = ".precbisect"
_PLAN, _ONNX, _ENGINE, _REPORT = "plan.json", "model.mixed.onnx", "model.engine", "report.html"


@contextmanager
def output_folder(out: Path, progress: Progress | None, model: Path | None = None) -> Iterator[None]:
    """Check the folder before the search, and hold it against other runs until the results are in place."""
    require_writable(out)
    protect([model], [out / name for name in (_PLAN, _ONNX, _ENGINE, _REPORT)])
    for name in (_PLAN, _ONNX, _ENGINE, _REPORT):
        if (out / name).is_dir():
            raise OutputError(
                f"Cannot write '{out / name}': it is a folder. Move it, or choose another --out."
            )
    with locked(out / WORK_FOLDER, progress or (lambda _: None)):
        yield


def write_outputs(result: Result, out: Path) -> str:
    """Write all the files before any replaces an earlier one. Return a line that says what was written."""
    has_engine = builds_engines(result.environment.backend)
    with writing(out), tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=out / WORK_FOLDER) as folder:
        draft = Path(folder)
        try:
            result.save_onnx(draft / _ONNX)
            result.save_report(draft / _REPORT)
            if has_engine:
                result.save_engine(draft / _ENGINE)
            result.plan.save(draft / _PLAN)
        except OutputError as error:
            # The user knows the files by their final names.
            raise OutputError(str(error).replace(folder, str(out))) from error
        data = f"{_ONNX}.data"
        if (draft / data).exists():
            # The earlier model must never be seen beside this data.
            (out / _ONNX).unlink(missing_ok=True)
        names = [name for name in (data, _ONNX, _ENGINE, _REPORT, _PLAN) if (draft / name).exists()]
        for name in names:
            (draft / name).replace(out / name)
    message = f"Wrote {', '.join(reversed(names))} to {out}."
    if not has_engine and (out / _ENGINE).exists():
        return f"{message} The {_ENGINE} there is from an earlier run, and may not match this plan."
    return message if has_engine else f"{message} For an engine, run `precbisect build`."
