"""One search for several GPUs. Each host is a stand-in with faults of its own; nothing is connected to."""

import hashlib
from functools import partial

import pytest

from precbisect import Plan, Trtexec, find_culprit_layers, verify_plan
from precbisect.backends import choice
from precbisect.errors import OptionError
from tests.helpers.commands import run_cli, save_case
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import broken_norm, names

HOSTS = ["me@orin", "desk"]


@pytest.fixture
def fleet(monkeypatch):
    def install(*faults):
        """Returns the hosts in the order in which they are visited."""
        by_host, visits = dict(zip(HOSTS, faults, strict=True)), []

        def opener(setup):
            visits.append(setup.host)
            return FaultyBackend(Faults(gpu=f"GPU of {setup.host}", **by_host[setup.host]), setup)

        monkeypatch.setitem(choice._BY_NAME, "trtexec", {"trtexec": opener})
        return visits

    return install


find = partial(find_culprit_layers, *broken_norm(), trtexec=Trtexec(hosts=HOSTS), measure_latency=False)


def engines(plan):
    return {p.gpu: p.engine_sha256 for p in plan.own_proofs() if p.target_met and p.route != "emulated"}


@pytest.mark.slow
def test_the_command_writes_one_plan_and_each_hosts_proved_engine(fleet, monkeypatch, capsys, tmp_path):
    visits, (model, sample), out = fleet({}, {}), broken_norm(), tmp_path / "out"
    path, inputs = save_case(tmp_path, model, [sample])
    hosts = [word for host in HOSTS for word in ("--host", host)]
    assert run_cli(monkeypatch, capsys, "find", path, "--inputs", inputs, "--out", out, *hosts)[0] == 0
    assert visits == HOSTS
    proved = engines(Plan.load(out / "plan.json"))
    assert {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in out.glob("*.engine")} == {
        "model.me@orin.engine": proved["GPU of me@orin"],
        "model.desk.engine": proved["GPU of desk"],
    }


@pytest.mark.slow
def test_a_pin_that_a_later_host_needs_is_proved_on_the_earlier_one_too(fleet, tmp_path):
    visits, result = fleet({}, {"noisy": {"head": 0.1}}), find()
    assert (result.target_met, names(result)) == (True, ["square", "mean", "head"])
    assert (visits, result.hosts) == ([*HOSTS, HOSTS[0]], tuple(HOSTS))
    for host in HOSTS:
        result.save_engine(tmp_path / "model.engine", host=host)
        saved = hashlib.sha256((tmp_path / "model.engine").read_bytes()).hexdigest()
        assert saved == engines(result.plan)[f"GPU of {host}"]
    with pytest.raises(OptionError, match="Name one of them"):
        result.save_engine(tmp_path / "model.engine")


@pytest.mark.slow
def test_a_miss_on_one_host_is_the_answer(fleet):
    fleet({}, {"noisy": {"head": 0.1}, "in_fp32_too": True})
    result = find()
    assert (result.target_met, result.hosts) == (False, ())
    assert "GPU of desk" in result.verdict


def test_only_find_takes_several_hosts(fleet):
    fleet({}, {})
    model, sample = broken_norm()
    with pytest.raises(OptionError, match="only `find` takes"):
        verify_plan(model, find().plan, sample, trtexec=Trtexec(hosts=HOSTS))
