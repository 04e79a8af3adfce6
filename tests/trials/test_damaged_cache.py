"""What a run trusts on disk."""

import json

import pytest

from precbisect import find_culprit_layers
from tests.helpers import faulty
from tests.helpers.graphs import broken_norm
from tests.helpers.plans import essence

pytestmark = pytest.mark.slow


def numbers(change):
    """Every measurement stays well-formed, and says something else."""

    def damage(records):
        return [
            [checksum, {at: {key: change(v) for key, v in found.items()} for at, found in record.items()}]
            for checksum, record in records
        ]

    return damage


def each_record(change):
    return lambda records: [[checksum, change(record)] for checksum, record in records]


DAMAGE = {
    "zeros": numbers(lambda value: 0.0),
    "a little larger": numbers(lambda value: value * 1.01),
    "text": numbers(str),
    "nulls": numbers(lambda value: None),
    "another sample": each_record(lambda record: {"7": record["0"]}),
    "no index": each_record(lambda record: {"first": record["0"]}),
    "a list": each_record(lambda record: list(record.values())),
    "no checksum": lambda records: [record for _, record in records],
    "another trial's record": lambda records: [*records[1:], records[0]],
    "null": lambda records: [None] * len(records),
    "two letters": lambda records: ["ab"] * len(records),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("backend", ["emulator", "faulty"])
def test_a_cached_trial_that_is_valid_json_but_damaged_is_measured_again(
    backend, damage, monkeypatch, tmp_path
):
    def search():
        result = find_culprit_layers(*broken_norm(), backend=backend, work_dir=tmp_path)
        return essence(result.plan), [(trial.purpose, trial.error, trial.cached) for trial in result.trials]

    faulty.install(monkeypatch)
    plan, trials = search()
    files = sorted(tmp_path.glob("trials/*/*.json"))
    sound = [file.read_bytes() for file in files]
    assert len(files) > 1
    assert not all(cached for *_, cached in trials)
    assert all(cached for *_, cached in search()[1])

    for file, document in zip(files, DAMAGE[damage](list(map(json.loads, sound))), strict=True):
        file.write_text(json.dumps(document))
    assert search() == (plan, trials)
    assert [file.read_bytes() for file in files] == sound
