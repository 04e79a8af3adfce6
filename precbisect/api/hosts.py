"""One plan that holds on several GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from precbisect.api.result import Result
from precbisect.plan.schema import Plan, digest_of


def on_every_host(find: Callable[[str, Plan | None], Result], hosts: Sequence[str]) -> Result:
    """Each host starts from the plan so far. If one adds to it, the earlier ones prove it again.

    A search drops nothing that it was given but rewrites for speed, which only the first adds, so this ends.
    A miss anywhere is the answer.
    """
    results: dict[str, Result] = {}
    pending, plan = list(hosts), None
    while pending:
        host = pending.pop(0)
        result = results[host] = find(host, plan)
        if not result.target_met:
            return result
        plan = result.plan
        pending += [
            h for h, r in results.items() if digest_of(r.plan) != digest_of(plan) and h not in pending
        ]
    return replace(result, _by_host={host: results[host]._deliverables for host in hosts})
