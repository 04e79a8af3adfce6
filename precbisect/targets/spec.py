"""From what the user passed as a target to the checks on each output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from precbisect.common.signature import TensorSpec, is_float
from precbisect.errors import TargetError
from precbisect.targets.bounds import Bound, Tolerance
from precbisect.targets.check import Check, Scope, Written, spell
from precbisect.targets.decisions import Classes, Neighbours
from precbisect.targets.distance import is_numeric
from precbisect.targets.grammar import TOP_K, read_spec
from precbisect.targets.guards import DEFAULT_LIMIT, Guards
from precbisect.targets.metric import Metric, MetricCheck, Predicate, PredicateCheck
from precbisect.targets.script import SCRIPT, load_script
from precbisect.targets.shares import Agreement, Rows, TopK
from precbisect.targets.target import Target
from precbisect.targets.ties import DEFAULT_CLOSENESS, Ties
from precbisect.targets.variation import DEFAULT_LIMIT as DEFAULT_VARIATION
from precbisect.targets.variation import Varies

TargetLike = str | Metric | Predicate | Sequence[str | Metric | Predicate] | None

# Polygraphy's value for whichever of rtol and atol is left out.
_DEFAULT_TOLERANCE = 1e-5
_DEFAULT_ROW_TOLERANCE = 1e-2
_FOR_FLOATS = f"rel_l2=1e-2,guards={DEFAULT_LIMIT},varies={DEFAULT_VARIATION},ties={DEFAULT_CLOSENESS}"
# Among thousands of labels, a few near ties go unrecognised.
_FOR_INTEGERS = f"agree=0.999,ties={DEFAULT_CLOSENESS}"


def parse_target(spec: TargetLike, outputs: Sequence[TensorSpec], *, run_scripts: bool = False) -> Target:
    """Check a target against the model's outputs. With none, it is the default for their types.

    `run_scripts` lets `FILE.py:NAME` run that file. It is for what the user typed, never for a plan's target.
    """
    parts: Sequence[object] = [spec] if isinstance(spec, str) or not isinstance(spec, Sequence) else spec
    if spec is None or not parts:
        has_floats = any(is_float(output.dtype) for output in outputs)
        parts = [_FOR_FLOATS if has_floats else _FOR_INTEGERS]
    terms: dict[Scope, dict[str, float]] = {}
    callbacks: list[Check] = []
    for part in parts:
        if run_scripts and isinstance(part, str) and (script := SCRIPT.fullmatch(part)):
            part = load_script(script[1], script[2])
        if isinstance(part, str):
            scope, pairs = read_spec(part, [output.name for output in outputs])
            for name, value in pairs:
                if (earlier := terms.setdefault(scope, {}).setdefault(name, value)) != value:
                    raise TargetError(
                        f"The target '{part}' sets {name} again, after {name}={spell(earlier)}. Keep one."
                    )
        elif isinstance(part, Metric):
            callbacks.append(MetricCheck(part.function, len(callbacks), part))
        elif callable(part):
            callbacks.append(PredicateCheck(part, len(callbacks)))
        else:
            raise TargetError(
                f"The target {part!r} is not a spec, a Metric or a function. Write it like 'rel_l2=1e-2'."
            )
    written = [check for scope, values in terms.items() for check in _checks(scope, values)]
    if not callbacks and all(isinstance(check, Ties) for check in written):
        raise TargetError(
            "The target sets only ties, which checks nothing. Write it like 'agree=1,ties=0.01'."
        )
    return Target((*(_bind(check, written, outputs) for check in written), *callbacks), tuple(outputs))


def _checks(scope: Scope, terms: dict[str, float]) -> Iterator[Written]:
    axis = int(terms["axis"]) if "axis" in terms else None
    if "tol" in terms and "rows" not in terms:
        raise TargetError("The target sets tol, which belongs to rows. Write 'rows=1,tol=1e-2', or use atol.")
    if axis is not None and not any(name in ("rows", "classes") or TOP_K.fullmatch(name) for name in terms):
        raise TargetError(
            "The target sets axis, which belongs to topK, classes or rows. Write it like 'top1=1,axis=1'."
        )
    first_tolerance = next((name for name in terms if name in ("rtol", "atol")), None)
    for name, value in terms.items():
        if name in ("rel_l2", "max_abs", "cosine", "snr"):
            yield Bound(scope, name, value)
        elif name == first_tolerance:
            rtol, atol = (terms.get(each, _DEFAULT_TOLERANCE) for each in ("rtol", "atol"))
            yield Tolerance(scope, "rtol", rtol, atol)
        elif name == "agree":
            yield Agreement(scope, name, value)
        elif name == "classes":
            yield Classes(scope, name, value, axis)
        elif name == "neighbours":
            yield Neighbours(scope, name, value)
        elif name == "guards":
            yield Guards(scope, name, value)
        elif name == "varies":
            yield Varies(scope, name, value)
        elif name == "ties":
            yield Ties(scope, name, value)
        elif name == "rows":
            yield Rows(scope, name, value, terms.get("tol", _DEFAULT_ROW_TOLERANCE), axis)
        elif top := TOP_K.fullmatch(name):
            yield TopK(scope, name, value, int(top[1]), axis)


def _bind(check: Written, written: Sequence[Written], outputs: Sequence[TensorSpec]) -> Written:
    if not check.scope.text:
        check = replace(check, scope=Scope("", _implied_outputs(check, written, outputs)))
    for output in outputs:
        if output.name in check.scope.names and (fact := _why_not_applicable(check, output)):
            raise TargetError(
                f"The target '{check.spec}' does not fit output '{output.name}': {fact}. "
                "Name another output, or choose another check."
            )
    if isinstance(check, Guards):
        discrete = (o.name for o in outputs if o.name in check.scope.names and not is_float(o.dtype))
        return replace(check, discrete=tuple(discrete))
    return check


def _implied_outputs(
    check: Written, written: Sequence[Written], outputs: Sequence[TensorSpec]
) -> tuple[str, ...]:
    """What a spec with no names covers. A named spec of the same kind takes its place."""
    if isinstance(check, Rows):
        names = [output.name for output in outputs if is_numeric(output.dtype) and not output.is_sequence]
        wanted = "output with rows"
    else:
        exact, any_type = isinstance(check, Agreement), isinstance(check, Guards | Ties)
        rows = [other.scope for other in written if isinstance(other, Rows)]
        names = [
            output.name
            for output in outputs
            if (any_type or is_float(output.dtype) != exact)
            and not any(not s.text or output.name in s.names for s in rows)
        ]
        kind = "" if any_type else "integer or boolean " if exact else "float "
        wanted = f"{kind}output" + (" outside rows=" if rows else "")
    taken = {name for other in written if other.kind == check.kind for name in other.scope.names}
    left = tuple(name for name in names if name not in taken)
    if not names or (isinstance(check, Rows) and not left):
        raise TargetError(
            f"The target '{check.spec}' covers nothing: the model has no {wanted} for it. "
            f"Drop it, or name an output, as in '{outputs[0].name}:{check.spec}'."
        )
    return left


def _why_not_applicable(check: Written, output: TensorSpec) -> str | None:
    if not is_numeric(output.dtype) and not isinstance(check, Agreement | Guards | Ties):
        return "it holds no real numbers. Use agree=1"
    if isinstance(check, Varies | Classes | Neighbours) and not is_float(output.dtype):
        return "it holds no floats. Use agree=1"
    if not isinstance(check, TopK | Rows):
        return None
    if output.is_sequence:
        return "it is a sequence of tensors. Name another output, or use rel_l2"
    if output.shape is None or isinstance(check, Rows):
        return None
    if (check.axis or 0) >= len(output.shape):
        return f"its shape {output.shape} has no such axis. Name the output that holds the class scores"
    sizes = output.shape[1:] or output.shape if check.axis is None else (output.shape[check.axis],)
    classes = next((size for size in reversed(sizes) if size != 1), 1)
    if isinstance(classes, int) and 0 < classes <= check.k:
        return f"it has {classes} classes, so the check could never fail. Lower k, or set axis="
    return None
