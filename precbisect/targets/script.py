"""A metric in a Python file, named as `FILE.py:NAME`."""

import re
import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

from precbisect.common.files import importing_from
from precbisect.errors import TargetError
from precbisect.targets.metric import Metric, Predicate

# Every other spec has an equals sign after its last colon.
SCRIPT = re.compile(r"(.+\.py):(\w+)", re.DOTALL)


class _Function:
    """Pickled as its file and name, since no worker could import it."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self.__name__ = path, name
        try:
            with importing_from(path.parent):
                self.defined = runpy.run_path(str(path)).get(name)
        except (Exception, SystemExit) as error:
            raise TargetError(
                f"The metric file '{path}' raised {type(error).__name__}: {error}. Mend it."
            ) from error
        function = self.defined.function if isinstance(self.defined, Metric) else self.defined
        if not callable(function):
            raise TargetError(
                f"The file '{path}' has no function or Metric '{name}'. Define {name}(outputs, reference) "
                f"to return a bool, or set {name} = Metric(function, at_least=...)."
            )
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        with importing_from(self._path.parent):
            return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path, self.__name__)


def load_script(file: str, name: str) -> Metric | Predicate:
    """Runs the file. Like a data loader, it may import the modules beside it."""
    try:
        path = Path(file).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise TargetError(f"The metric file '{file}' does not exist. Check the path.") from error
    function = _Function(path, name)
    return replace(function.defined, function=function) if isinstance(function.defined, Metric) else function
