"""Finding the best backend that works."""

from collections.abc import Mapping
from dataclasses import dataclass

from precbisect.backends.tensorrt.backend import HOW_TO_INSTALL, installed_modules
from precbisect.errors import BackendError
from precbisect.options import Progress
from precbisect.plan import Environment
from precbisect.trials.pool import Pool


@dataclass(frozen=True)
class Choice:
    pool: Pool
    environment: Environment
    # Why better backends were passed over, if any was.
    notes: tuple[str, ...]


def choose(name: str, pools: Mapping[str, Pool], progress: Progress) -> Choice:
    """Try the pools in order. `name` is what the user asked for."""
    passed_over: dict[str, list[str]] = {}
    for label, pool in pools.items():
        try:
            environment = pool.describe()
        except BackendError as error:
            pool.close()
            passed_over.setdefault(str(error).rstrip("."), []).append(label)
            continue
        progress(f"Using {label}" + (f" on {environment.gpu}" if environment.gpu else ""))
        reasons = "; ".join(f"{', '.join(labels)} ({reason})" for reason, labels in passed_over.items())
        return Choice(pool, environment, (f"Passed over {reasons}.",) if reasons else ())
    advice = f"; {HOW_TO_INSTALL}" if name == "tensorrt" and not installed_modules() else ""
    raise BackendError(
        f"The backend '{name}' does not work here: {'; '.join(passed_over)}{advice}. "
        "The emulator needs no GPU."
    )
