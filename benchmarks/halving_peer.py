"""onnxconverter-common's own mixed-precision search, with precbisect's emulator as its judge.

Left alone it would judge on the CPU provider, which hides FP16 overflow. So its converter and its runner
are replaced, and it gets all that the emulator offers: early stops, the worst sample first, and resuming.
"""

import contextlib
import io
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from precbisect.api.arguments import load_arguments, load_planned
from precbisect.common.options import Limits
from precbisect.precision.assignment import Assignment
from precbisect.trials.run import RunOptions


def halving_search(model_path: Path, samples: Path) -> tuple[frozenset[str], int, float]:
    """Return the nodes that it keeps in FP32, its trials, and its wall seconds."""
    from onnxconverter_common import auto_mixed_precision as peer

    start = time.perf_counter()
    given = load_arguments(load_planned(model_path, None, False, None, None), samples, None)
    nodes, trials = given.model.nodes, 0
    with given.open(RunOptions("emulator", Limits(max_trials=10**6))) as run:

        def convert(_: Any, node_block_list: list[str], **__: Any) -> frozenset[str]:
            return frozenset(nodes.keys() & node_block_list)

        def passes(pins: Any, _: Any) -> bool:
            nonlocal trials
            if not isinstance(pins, frozenset):
                return True
            trials += 1
            return run.engine.trial(Assignment(pins), "halving").met

        replacements = {
            "float16": SimpleNamespace(convert_float_to_float16=convert),
            "get_tensor_values_using_ort": passes,
            "add_missing_dtypes_using_ort": lambda model, _: model,
            # Its copy of the model for each trial would only be thrown away.
            "copy": SimpleNamespace(deepcopy=lambda model: model),
        }
        with mock.patch.multiple(peer, **replacements), contextlib.redirect_stdout(io.StringIO()):
            pins = peer.auto_convert_mixed_precision(given.model.proto, {}, lambda _, met: met)
    return pins, trials, time.perf_counter() - start
