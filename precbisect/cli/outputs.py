"""The folder that `find` writes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from precbisect.api.result import Result
from precbisect.cli.console import say
from precbisect.common.files import protect, require_writable, staging_folder, writing
from precbisect.common.options import Progress
from precbisect.common.spelling import file_name
from precbisect.errors import OutputError
from precbisect.export import keeping
from precbisect.trials.cache import locked

WORK_FOLDER = keeping.WORK_FOLDER
PLAN, _ONNX, _ENGINE, _REPORT = "plan.json", "model.mixed.onnx", "model.engine", "report.html"
_EMULATED_PLAN = "plan.emulated.json"


@contextmanager
def output_folder(out: Path, progress: Progress | None, model: Path | None = None) -> Iterator[None]:
    """Check the folder before the search, and hold it against other runs until the results are in place."""
    require_writable(out)
    protect([model], [out / name for name in (PLAN, _ONNX, _ENGINE, _REPORT, _EMULATED_PLAN)])
    for name in (PLAN, _ONNX, _ENGINE, _REPORT):
        if (out / name).is_dir():
            raise OutputError(
                f"Cannot write '{out / name}': it is a folder. Move it, or choose another --out."
            )
    with locked(out / WORK_FOLDER, progress or (lambda _: None)):
        yield


def write_draft(result: Result, out: Path) -> None:
    """An emulated plan has a name of its own, so that it never takes a proved one's place."""
    if result.environment.route == "emulated":
        _keep(out, [_EMULATED_PLAN])
        result.plan.save(out / _EMULATED_PLAN)
        keeping.record_written(out, [_EMULATED_PLAN])
    else:
        write_outputs(result, out)


def engine_files(result: Result) -> dict[str, str | None]:
    """The name of each engine's file, with its host if there are several."""
    if result.hosts:
        return {f"model.{file_name(host)}.engine": host for host in result.hosts}
    return {_ENGINE: None} if result.environment.on_engine else {}


def write_outputs(result: Result, out: Path) -> str:
    """Write all the files before any replaces an earlier one. Return a line that says what was written."""
    engines = engine_files(result)
    with writing(out), staging_folder(out / WORK_FOLDER) as draft:
        try:
            result.save_onnx(draft / _ONNX)
            result.save_report(draft / _REPORT)
            for name, host in engines.items():
                result.save_engine(draft / name, host=host)
            result.plan.save(draft / PLAN)
        except OutputError as error:
            # The user knows the files by their final names.
            raise OutputError(str(error).replace(str(draft), str(out))) from error
        data, results = f"{_ONNX}.data", (_ONNX, *engines, _REPORT, PLAN)
        _keep(out, [*results, _EMULATED_PLAN])
        if (draft / data).exists():
            # The earlier model must never be seen beside this data.
            (out / _ONNX).unlink(missing_ok=True)
        names = [name for name in (data, *results) if (draft / name).exists()]
        for name in names:
            (draft / name).replace(out / name)
        (out / _EMULATED_PLAN).unlink(missing_ok=True)
    keeping.record_written(out, results)
    message = f"Wrote {', '.join(reversed(names))} to {out}."
    if _ENGINE not in engines and (out / _ENGINE).exists():
        return f"{message} The {_ENGINE} there is from an earlier run, and may not match this plan."
    return message


def _keep(out: Path, names: list[str]) -> None:
    """It is said at once, since the run may yet be interrupted."""
    for warning in keeping.keep_users_files(out, names):
        say(f"Warning: {warning}", style="yellow", stderr=True)
