"""`polygraphy debug precision --mode bisect`, on the same samples and target as precbisect.

Run as a script, this is the check that Polygraphy calls after each build. It imports no more than it needs,
so that it adds little to Polygraphy's time.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cold_start import run_cold

_TARGET = 1e-2
_POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"


def bisect(model: Path, samples: Path, seconds: float) -> tuple[bytes | None, int, float]:
    """Return the last engine that passed, the number of builds, and the wall seconds."""
    import onnxruntime

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        for path in samples.glob("*.npz"):
            np.savez(
                folder / path.name, **dict(zip(names, session.run(names, dict(np.load(path))), strict=True))
            )
        command = [sys.executable, "-c", _POLYGRAPHY, "debug", "precision", str(model.resolve())]
        command += ["--fp16", "--mode", "bisect", "--check", sys.executable, str(Path(__file__).resolve())]
        (folder / "errors.txt").touch()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run_cold([*command, str(samples.resolve())], cwd=folder, stdout=sys.stderr, timeout=seconds)
        passed = folder / "passed.engine"
        builds = len((folder / "errors.txt").read_text().split())
        return passed.read_bytes() if passed.exists() else None, builds, time.perf_counter() - start


def check(samples: Path) -> bool:
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    errors = []
    with TrtRunner(engine_from_bytes(Path("polygraphy_debug.engine").read_bytes())) as runner:
        wanted = runner.get_input_metadata(use_numpy_dtypes=False)
        for path in samples.glob("*.npz"):
            outputs = runner.infer({k: v.astype(wanted[k].dtype.numpy()) for k, v in np.load(path).items()})
            errors += [
                np.linalg.norm(outputs[k] - v) / np.linalg.norm(v) for k, v in np.load(path.name).items()
            ]
    with Path("errors.txt").open("a") as log:
        print(np.max(errors), file=log)
    if passed := bool(np.max(errors) <= _TARGET):
        shutil.copy("polygraphy_debug.engine", "passed.engine")
    return passed


if __name__ == "__main__":
    sys.exit(0 if check(Path(sys.argv[1])) else 1)
