"""The text of one spec: `[OUTPUT[,OUTPUT...]:]KEY=NUMBER[,KEY=NUMBER...]`."""

import difflib
import math
import re
from collections.abc import Callable, Sequence

from precbisect.errors import TargetError
from precbisect.targets.check import Scope
from precbisect.targets.metric import PREFIX
from precbisect.targets.script import SCRIPT

TOP_K = re.compile(r"top([1-9][0-9]{0,8})")
_CALLBACK = re.compile(re.escape(PREFIX) + r".*([<>]=[-+.e0-9]+|=true)", re.DOTALL)

_Range = tuple[Callable[[float], bool], str]
_SIZE: _Range = (lambda value: value >= 0, "a number from 0 up, such as 1e-2")
_SHARE: _Range = (lambda value: 0 < value <= 1, "a share above 0 and up to 1, such as 0.99")
_RANGES: dict[str, _Range] = {
    "rel_l2": _SIZE,
    "max_abs": _SIZE,
    "rtol": _SIZE,
    "atol": _SIZE,
    "cosine": (lambda value: -1 <= value <= 1, "a number from -1 to 1, such as 0.9999"),
    "snr": (lambda value: True, "a number of decibels, such as 40"),
    "top1": _SHARE,
    "classes": _SHARE,
    "neighbours": _SHARE,
    "agree": _SHARE,
    "rows": _SHARE,
    "guards": _SIZE,
    "varies": _SIZE,
    "ties": _SIZE,
    "tol": _SIZE,
    "axis": (lambda value: value >= 0 and value.is_integer(), "a whole number from 0 up"),
}


def read_spec(spec: str, outputs: Sequence[str]) -> tuple[Scope, list[tuple[str, float]]]:
    """The outputs that a spec names (none, if it has no colon), and its terms."""
    if _CALLBACK.fullmatch(spec) or SCRIPT.fullmatch(spec):
        raise TargetError(
            f"The target '{spec}' is a Python function, which a plan cannot store. "
            "Give it again: --target FILE.py:NAME, or target= in Python."
        )
    # Terms hold no colon, so the last one ends the names, whatever those hold.
    text, colon, terms = spec.rpartition(":")
    if colon and _split_names(text, outputs) is None and _split_names(text.strip(), outputs):
        text = text.strip()
    pairs = [_read_term(spec, term) for term in terms.split(",")]
    names = _split_names(text, outputs) if colon else ()
    if names is None:
        listed = ", ".join(f"'{name}'" for name in outputs[:20]) + (", ..." if len(outputs) > 20 else "")
        fix = "Give each output's terms as a target of its own" if "=" in text else "Use one of these"
        raise TargetError(f"The target '{spec}' names '{text}', but the model's outputs are {listed}. {fix}.")
    return Scope(text, tuple(dict.fromkeys(names))), pairs


def _split_names(text: str, outputs: Sequence[str]) -> tuple[str, ...] | None:
    """Names may hold commas themselves, so the longest that fits is taken first."""
    if text in outputs:
        return (text,)
    for name in sorted(outputs, key=len, reverse=True):
        if text.startswith(name + ",") and (rest := _split_names(text[len(name) + 1 :].lstrip(), outputs)):
            return (name, *rest)
    return None


def _read_term(spec: str, term: str) -> tuple[str, float]:
    name, equals, number = (part.strip() for part in term.partition("="))
    name = name.lower()
    if not equals:
        raise TargetError(
            f"The target '{spec}' has '{term}' where KEY=NUMBER belongs. "
            "Write it like 'rel_l2=1e-2', 'logits:top1=1', 'rtol=1e-3,atol=1e-3' or 'metrics.py:function'."
        )
    if (allowed := _RANGES.get("top1" if TOP_K.fullmatch(name) else name)) is None:
        guess = "".join(f" Did you mean '{near}='?" for near in difflib.get_close_matches(name, _RANGES, 1))
        raise TargetError(
            f"The target '{spec}' has the unknown key '{name}'. Use one of {', '.join(_RANGES)}.{guess}"
        )
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and allowed[0](value)):
        raise TargetError(f"The target '{spec}' sets {name} to '{number}'. Give {allowed[1]}.")
    return name, value
