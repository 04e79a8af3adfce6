"""Finding the best backend that works."""

from collections.abc import Mapping

from precbisect.backends.base import NotInstalled
from precbisect.common.notes import Event, Note, note
from precbisect.common.options import Progress
from precbisect.errors import BackendError
from precbisect.trials.pool import Pool


def choose(name: str, pools: Mapping[str, Pool], progress: Progress) -> tuple[Pool, tuple[Note, ...]]:
    """Try the pools in order, and note why any was passed over. `name` is what the user asked for."""
    passed_over: dict[str, list[str]] = {}
    remedies = []
    for label, pool in pools.items():
        try:
            environment = pool.describe()
        except BackendError as error:
            pool.close()
            passed_over.setdefault(str(error).rstrip("."), []).append(label)
            remedies.append(error.remedy if isinstance(error, NotInstalled) else "")
            continue
        progress(f"Using {label}" + (f" on {environment.gpu}" if environment.gpu else ""))
        return pool, (note(Event.BACKENDS_PASSED_OVER, by_error=passed_over),) if passed_over else ()
    advice = f"; {remedies[0]}" if all(remedies) else ""
    raise BackendError(
        f"The backend '{name}' does not work here: {'; '.join(passed_over)}{advice}. "
        "The emulator needs no GPU."
    )
