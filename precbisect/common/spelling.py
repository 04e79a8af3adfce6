"""How names and numbers are spelled. Everything added here is ASCII, which any console can show."""

import math
import urllib.parse
from collections.abc import Iterable

UNMEASURED = "-"


def printable(text: str) -> str:
    """Write control, bidi and other invisible characters as Python escapes, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, limit: int) -> str:
    """Cut from the middle, since node names differ at both ends."""
    text = printable(text)
    if len(text) <= limit:
        return text
    head = (limit - 3) // 3
    return f"{text[:head]}...{text[head + 3 - limit :]}"


def number(value: float | None) -> str:
    """3,120 or 0.25 or 9.7e6. Values near FP16's limit are spelled out, to tell 65,504 from 65,600."""
    if value is None:
        return UNMEASURED
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "infinity" if value > 0 else "-infinity"
    if value == 0 or 0.01 <= abs(value) < 1e6:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def near_one(value: float) -> str:
    """For a cosine, whose digits only begin to tell after its nines."""
    if not 0.99 < value < 1:
        return number(value)
    digits = 1 - math.floor(math.log10(1 - value))
    return f"{value:.{digits}f}" if digits <= 7 else ">0.999999"


def milliseconds(value: float | None) -> str:
    return UNMEASURED if value is None else f"{number(value)} ms"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2f} s"


def percent(share: float) -> str:
    """Never round to all or nothing."""
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str], most: int = 8) -> str:
    every = list(items)
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if every[most:] else "")


def quoted(names: Iterable[object], most: int = 12) -> str:
    return listed((f"'{name}'" for name in names), most) or "none"


def file_name(text: str) -> str:
    """Distinct texts give distinct names, which any file system takes."""
    return urllib.parse.quote(text, safe="@")


def spaced(identifier: str) -> str:
    return identifier.replace("_", " ")


def nan_last(error: float) -> tuple[bool, float]:
    """A sort key that ranks NaN above infinity."""
    return (True, 0.0) if math.isnan(error) else (False, error)
