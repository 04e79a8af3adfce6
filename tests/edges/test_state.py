"""State that is fed back: how it is recognised or named, and that the plan holds over a long run."""

import numpy as np
import pytest
from onnx import TensorProto

from precbisect import find_culprit_layers, verify_plan
from precbisect.edges.calls import parting
from precbisect.errors import OptionError
from precbisect.report import render_page
from tests.helpers import faulty
from tests.helpers.graphs import FLOAT, INT64, names, normal
from tests.helpers.graphs_beyond import feeds, mlp
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.running import emulated, exact
from tests.helpers.searching import holds, search


def last_error(model, run, first, state, calls=3000):
    ends = []
    for call in (exact(model), run):
        feed = first
        for number in range(calls):
            outputs = call(feed | {"x": normal(1, WIDTH, seed=100 + number % 50)})
            feed = first | {name: outputs[source] for name, source in state.items()}
        ends.append(outputs)
    return max(np.linalg.norm(ends[1][n] - a) / np.linalg.norm(a) for n, a in ends[0].items())


def streaming(update, name="a", source="b", start=0.0):
    g = Net()
    features = g.Add(g.dense(g.input("x", [1, WIDTH])), 4.0)
    state = g.Identity(update(g, g.input(name, [1, WIDTH]), features), outputs=[source])[0]
    model = g.done(g.Sub(features, g.Mul(state, 0.5)), state)
    return model, feeds(1, WIDTH, **{name: np.full((1, WIDTH), start, "f")})


UPDATES = {
    "a step toward the input": lambda g, old, new: g.Add(old, g.Mul(g.Sub(new, old), 3e-4)),
    "a sum": lambda g, old, new: g.Sum(old, new),
    "a decaying peak": lambda g, old, new: g.Add(g.Mul(old, 0.9998), g.Mul(g.Abs(new), 1e-3)),
    "a gated cell": lambda g, old, new: g.Add(g.Mul(old, g.Sigmoid(g.Add(new, 5.0))), g.Mul(new, 1e-3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("update", UPDATES)
def test_the_plan_holds_after_thousands_of_calls(update):
    model, samples = streaming(UPDATES[update])
    result = search(model, samples, edges="state")
    assert result.plan.state == {"a": "b"}
    assert f"a from b: 1x{WIDTH}" in render_page(result)
    plain, cured = (emulated(model, result.plan, is_plain) for is_plain in (True, False))
    assert (
        last_error(model, cured, samples[0], {"a": "b"})
        < 0.01
        < last_error(model, plain, samples[0], {"a": "b"})
    )


@pytest.mark.slow
def test_state_that_shows_no_sign_can_be_named_and_verify_runs_it():
    model, samples = streaming(UPDATES["a sum"], start=1.0)
    unseen = search(model, samples, edges="state")
    assert (unseen.plan.state, names(unseen)) == ({}, [])
    checked = verify_plan(model, unseen.plan, samples, backend="emulator", state={"a": "b"})
    assert (checked.target_met, "with the state fed back" in checked.checks[0]) == (False, True)
    named = search(model, samples, edges="state", state={"a": "b"})
    assert verify_plan(model, named.plan, samples, backend="emulator").beyond == named.beyond
    assert named.beyond == ("4,096 calls with the state fed back",)


def recognised(model, samples):
    return search(model, samples, edges="state", target="rel_l2=1").plan.state


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr("precbisect.edges.calls._MOST_CALLS", 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"), [("h0", "hn"), ("cache_in", "cache_out"), ("memory", "new_memory")]
)
def test_state_is_recognised_by_its_names(name, source, short_runs):
    case = streaming(lambda g, old, new: g.Tanh(g.Add(g.dense(old), new)), name, source, start=0.5)
    assert recognised(*case) == {name: source}


def test_the_state_of_an_lstm_is_recognised_from_the_graph(short_runs):
    g = Net()
    x, first, second = g.input("x", [3, 1, WIDTH]), g.input("p", [1, 1, 8]), g.input("q", [1, 1, 8])
    weights = g.weight(1, 32, WIDTH, scale=0.2), g.weight(1, 32, 8, scale=0.2)
    y, hidden, cell = g.LSTM(x, *weights, "", "", first, second, hidden_size=8, outputs=["y", "r", "s"])
    samples = feeds(3, 1, WIDTH, p=normal(1, 1, 8), q=normal(1, 1, 8, seed=1))
    assert recognised(g.done(y, cell, hidden), samples) == {"p": "r", "q": "s"}


def test_state_may_be_the_only_output(short_runs):
    g = Net()
    model = g.done(UPDATES["a step toward the input"](g, g.input("a", [1, WIDTH]), g.input("x", [1, WIDTH])))
    assert list(recognised(model, feeds(1, WIDTH, a=np.zeros((1, WIDTH), "f")))) == ["a"]


def test_numbered_names_and_text_are_no_state():
    g = Net()
    first = g.Tanh(g.dense(g.input("input_1", [1, WIDTH])), outputs=["output_1"])[0]
    text = g.Identity(g.input("id_in", [1], TensorProto.STRING), outputs=["id_out"])[0]
    model = g.done(first, g.dense(g.input("x", [1, WIDTH])), text)
    assert recognised(model, feeds(1, WIDTH, input_1=normal(1, WIDTH), id_in=np.array(["a"], object))) == {}


@pytest.mark.slow
def test_near_ties_in_a_run_cost_no_pin():
    g = Net()
    state = g.Tanh(
        g.Add(g.dense(g.input("h_in", [1, WIDTH]), 0.5), g.input("x", [1, WIDTH])), outputs=["h_out"]
    )[0]
    best = g.TopK(g.MatMul(state, g.weight(WIDTH, 400)), [100], outputs=["values", "rows"])[1]
    model = g.done(g.Gather(g.weight(400, 8), best), state)
    assert search(model, feeds(1, WIDTH, h_in=normal(1, WIDTH)), edges="state").culprits == ()


def test_a_residual_block_has_no_state():
    g = Net()
    x, other = g.input("hidden_in", [4, WIDTH]), g.input("x", [4, WIDTH])
    y = g.Add(x, mlp(g, g.Add(x, other)), outputs=["hidden_out"])[0]
    assert recognised(g.done(y), feeds(4, WIDTH, hidden_in=normal(4, WIDTH, seed=9))) == {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": {"c": "b"}}, "names the input 'c', and the model's inputs are 'x', 'a'"),
        ({"state": {"a": "a"}}, "names the output 'a'"),
        ({"state": {"a": "b"}, "edges": "none"}, "leave out 'state'"),
    ],
)
def test_a_wrong_state_is_refused(options, words):
    with pytest.raises(OptionError, match=words):
        search(*streaming(UPDATES["a sum"]), **options)


def test_a_state_of_another_shape_is_refused():
    g = Net()
    y = g.ReduceSum(g.Add(g.input("x", [4, WIDTH]), g.input("a", [4, WIDTH])), axes=[0], outputs=["b"])[0]
    with pytest.raises(OptionError, match=r"'b' \(float32, \(1, 32\)\) cannot be fed back"):
        search(g.done(y), feeds(4, WIDTH, a=normal(4, WIDTH)), state={"a": "b"})


def cached_decoder(offset, seen="seen", total="seen + length"):
    """One attention layer with a cache, a table of 128 positions, and logits near `offset`."""
    g = Net()
    ids, places = (g.input(name, [1, "length"], INT64) for name in ("ids", "places"))
    x = g.Add(g.Gather(g.weight(200, WIDTH), ids), g.Gather(g.weight(128, WIDTH), places))
    keys = g.Concat(g.input("kept", [1, seen, WIDTH]), g.dense(x), axis=1, outputs=["all"])[0]
    hidden = g.Sub(1.0, g.Cast(g.input("mask", [1, total], INT64), to=FLOAT))
    scores = g.Add(g.MatMul(g.dense(x, 0.2), g.Transpose(keys, perm=[0, 2, 1])), g.Mul(hidden, -1e4))
    features = g.Concat(g.Add(x, g.MatMul(g.Softmax(scores), keys)), g.Add(g.Mul(x, 0.0), 1.0), axis=2)
    head = np.concatenate([g.weight(WIDTH, 200, scale=0.3), np.full((WIDTH, 200), offset / WIDTH, "f")])
    model = g.done(g.MatMul(features, head, name="head", outputs=["scores"])[0], keys)
    samples = [
        {
            "ids": np.array([[7 * seen]]),
            "places": np.array([[seen]]),
            "kept": normal(1, seen, WIDTH, seed=seen),
            "mask": np.ones((1, seen + 1), np.int64),
        }
        for seen in (3, 4, 5, 6)
    ]
    return model, samples


@pytest.mark.slow
def test_a_decoder_keeps_its_greedy_text_and_its_cache_gets_room():
    model, samples = cached_decoder(offset=1070)
    result = search(model, samples)
    assert (result.plan.state, result.beyond[-1]) == (
        {"kept": "all"},
        "64 greedy tokens with the state fed back",
    )
    assert (result.groups[0].title, result.culprits[0].name) == ("1 common offset", "head")
    assert result.plan.shapes["kept"].max[1] >= 128

    def text(run):
        feed, tokens = samples[0], []
        for _ in range(64):
            outputs = run(feed)
            tokens.append(int(outputs["scores"].argmax()))
            mask = np.ones((1, feed["mask"].size + 1), np.int64)
            feed = {
                "ids": np.array([tokens[-1:]]),
                "places": feed["places"] + 1,
                "kept": outputs["all"],
                "mask": mask,
            }
        return tokens

    assert (
        text(emulated(model, result.plan)) == text(exact(model)) != text(emulated(model, result.plan, True))
    )


def test_a_top_1_target_blames_the_head_too():
    result = search(*cached_decoder(offset=4000), target="scores:top1=1", edges="none")
    assert [group.title for group in result.groups] == ["1 common offset"]


@pytest.mark.slow
def test_a_healthy_decoder_keeps_its_products_in_fp16():
    model, samples = cached_decoder(offset=0)
    result = search(model, samples)
    assert [c.name for c in result.culprits if c.op_type == "MatMul"] == []
    assert holds(model, result.plan, samples)


def test_text_may_part_only_at_a_near_tie():
    expected = np.array([[10.0, 9.95, 8.0, 5.0]])
    assert parting(expected, expected) == 0
    assert 0 < parting(expected, np.array([[0, 1, 0, 0]])) < 1 < parting(expected, np.array([[0, 0, 1, 0]]))


PROMPT = {
    "ids": [[5, 9, 2]],
    "places": [[0, 1, 2]],
    "kept": np.zeros((1, 0, WIDTH), "f"),
    "mask": [[1, 1, 1]],
}


@pytest.mark.slow
def test_a_prompt_with_an_empty_cache_is_enough_to_decode_from():
    result = search(cached_decoder(0, "past_length", "total_length")[0], PROMPT)
    assert (result.beyond[-1], result.warnings) == ("64 greedy tokens with the state fed back", ())


def test_a_cache_that_the_profile_gives_no_room_is_a_warning():
    result = search(cached_decoder(0)[0], PROMPT, edges="state")
    assert result.warnings[0].startswith("The state ('kept') could not be fed back")


@pytest.mark.slow
def test_drift_that_only_the_engine_has_is_cured_and_not_taken_for_a_fusion_fault(monkeypatch, short_runs):
    g = Net()
    turn = np.linalg.qr(g.weight(WIDTH, WIDTH))[0]
    turned = g.MatMul(g.input("h_in", [1, WIDTH]), turn, name="turn")
    state = g.Add(turned, g.Mul(g.input("x", [1, WIDTH]), 0.01), outputs=["h_out"])[0]
    faulty.install(monkeypatch, noisy={"turn": 4e-3})
    result = find_culprit_layers(
        g.done(state, g.Neg(state)),
        feeds(1, WIDTH, h_in=normal(1, WIDTH, seed=9)),
        backend="faulty",
        edges="state",
        measure_latency=False,
    )
    missed = [trial for trial in result.trials if (trial.backend, trial.outcome) == ("tensorrt", "missed")]
    assert any("with the state fed back" in trial.tightest for trial in missed)
    assert (result.target_met, "turn" in names(result)) == (True, True)
    # Looking for a fusion fault would take three more.
    assert result.plan.engine_builds <= 4


def test_a_fault_in_the_middle_of_a_run_is_traced_to_its_cause(short_runs):
    g = Net()
    count = g.Add(g.input("count_in", [1, 1]), 1.0, outputs=["count_out"])[0]
    gain = g.Add(g.Mul(g.Relu(g.Sub(1.0, g.Abs(g.Sub(count, 20.0)))), 1000.0), 1.0)
    loud = g.Mul(mlp(g, g.input("x", [1, WIDTH])), gain)
    mean = g.ReduceMean(g.Mul(loud, loud, name="square"), axes=[-1])
    model = g.done(mlp(g, g.Div(loud, g.Sqrt(mean))), count)
    result = search(model, feeds(1, WIDTH, count_in=np.zeros((1, 1), "f")), edges="state", rewrites=False)
    causes = {culprit.name: culprit.cause for culprit in result.culprits}
    assert (result.target_met, causes["square"]) == (True, "overflow")
    assert "bisect" not in {trial.purpose for trial in result.trials}
