"""The lowered path against tf.data itself, and both against NumPy."""

import logging
import pathlib

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.plan.tiny_plan import FEATURES, parse, step, train, v1
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.plans.graph.seeding import Stream
from fedbeam.core.plans.lowered.input_pipeline import DatasetOp, InputPipeline
from fedbeam.core.task.options.tf_data import to_tf_data
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from tests.core.plans.building import (
    CLIENTS,
    PLAIN,
    WHOLE,
    by_hand,
    client_on,
    column,
    make_plan,
    play,
    record,
    records,
    usual,
    with_tflite,
)

SIZE = len(records(1)[0])


def both(bench, plan, store=None, options=PLAIN):
    """Checks that the two paths agree, and returns the first's build, conclusion and outcomes."""
    store, source = store or bench.store(), bench.source(plan)
    fast, whole = bench.build(source, store, options), bench.build(source, store, WHOLE)
    assert fast.notes["plan"]["path"] == "lowered", fast.notes
    (ours, outcomes), (theirs, expected) = play(fast), play(whole)
    for name, value in theirs.aggregate.items():
        np.testing.assert_allclose(ours.aggregate[name], value, rtol=1e-5, atol=1e-6)
    for name in "status", "messages", "example_count", "example_size_bytes":
        assert getattr(outcomes, name).tolist() == getattr(expected, name).tolist()
    for name, values in expected.metrics.items():
        np.testing.assert_allclose(outcomes.metrics[name], values, rtol=1e-5)
    return fast, ours, outcomes


@pytest.mark.parametrize("options", [{}, WHOLE])
@pytest.mark.parametrize("convert", [lambda plan: plan, with_tflite], ids=["graphdef", "tflite"])
def test_a_round_matches_numpy(bench, options, convert):
    built = bench.build(convert(make_plan()), options=options)
    conclusion, outcomes = play(built)
    deltas, losses = zip(*(by_hand(np.zeros(2), n) for n in (0, 2, 6, 10)), strict=True)
    np.testing.assert_allclose(conclusion.state["server/weights"], -sum(deltas) / 18, rtol=1e-5)
    assert conclusion.metrics["train/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)
    assert built.notes["plan"]["graph"] == ("TFLite" if convert is with_tflite else "GraphDef")
    assert built.notes["plan"]["path"] == ("whole graph" if options else "lowered")
    assert outcomes.succeeded.all()
    sizes = {name: sum(map(len, examples)) for name, examples in CLIENTS.items()}
    assert column(built, outcomes, outcomes.example_size_bytes) == sizes
    assert column(built, outcomes, outcomes.metrics["loss"])["has 6"] == pytest.approx(losses[2])


def parse_one(record):
    return tf.io.parse_single_example(record, FEATURES)


def centred(records):
    batch = parse(records)
    return batch | {"y": batch["y"] - tf.reduce_mean(batch["y"])}


@pytest.mark.parametrize(
    ("pipeline", "read", "used"),
    [
        (lambda d: usual(d).take(2), 6, 6),
        (lambda d: usual(d.shuffle(4)).repeat(3).take(5), 16, 13),
        (lambda d: usual(d.shuffle(5, seed=3)).repeat(2), 20, 20),
        (lambda d: usual(d.skip(2)).repeat(2).prefetch(4).take(4), 15, 11),
        (lambda d: d.map(parse_one).batch(4, drop_remainder=True), 10, 8),
        (lambda d: d.repeat().batch(3).map(centred, num_parallel_calls=4).take(5), 15, 15),
    ],
)
def test_statistics_count_what_is_read(bench, pipeline, read, used):
    built, _, outcomes = both(bench, make_plan(client_on(pipeline)))
    assert column(built, outcomes, outcomes.example_count)["has 10"] == read
    assert column(built, outcomes, outcomes.example_size_bytes)["has 10"] == read * SIZE
    assert column(built, outcomes, outcomes.metrics["count"])["has 10"] == used
    assert built.workload.examples(np.array([10])) == read


def test_a_fleet_is_given_the_same_work_on_the_whole_graph_path(bench):
    built = bench.build(make_plan(client_on(lambda d: usual(d).repeat(3))), options=WHOLE)
    assert built.workload.examples(np.array([0, 10])).tolist() == [0, 30]


counted = st.builds(DatasetOp, st.sampled_from(["take", "skip", "repeat"]), st.integers(0, 4))
batch = st.builds(DatasetOp, st.just("batch"), st.integers(1, 4), st.booleans())
shuffle = st.builds(
    DatasetOp,
    st.just("shuffle"),
    st.integers(1, 12),
    stream=st.just(Stream(7, 9)),
    reshuffles=st.booleans(),
)
chains = st.tuples(batch, shuffle, counted, st.just(DatasetOp("take", 8))).flatmap(st.permutations)


@settings(max_examples=60)
@given(chains, st.integers(0, 9))
def test_any_chain_yields_what_tf_data_yields(chain, count):
    dataset = tf.data.Dataset.range(100, 100 + count).with_options(to_tf_data(Options()))
    for stage in chain:
        if stage.stream:
            handle = tf.raw_ops.ShuffleDataset(
                input_dataset=tf.data.experimental.to_variant(dataset),
                buffer_size=stage.count,
                seed=7,
                seed2=9,
                reshuffle_each_iteration=stage.reshuffles,
                output_types=[tf.int64],
                output_shapes=[dataset.element_spec.shape],
            )
            dataset = tf.data.experimental.from_variant(handle, dataset.element_spec)
        else:
            arguments = [stage.drop_remainder] if stage.kind == "batch" else []
            dataset = getattr(dataset, stage.kind)(stage.count, *arguments)
    used, _ = InputPipeline(b"", tuple(chain), [], []).batches(*np.array([[100], [count], [0]]))
    expected = [each.tolist() for each in dataset.as_numpy_iterator()]
    assert used.sizes.tolist() == list(map(len, expected))
    assert used.rows.tolist() == [row for each in expected for row in each]


def test_the_dataset_and_the_checkpoint_may_be_read_inside_a_function(bench):
    both(bench, make_plan(lambda device: tf.function(lambda: train(device), autograph=False)()))


def to_the_end(state, dataset):
    for batch in iter(dataset):
        state = step(state, batch)
    return state


def until_four(state, dataset):
    for batch in iter(dataset):
        state = step(state, batch)
        if state[1] >= 4:
            break
    return state


def iterating(loop):
    def client(device):
        start = device.weights()
        weights, count, loss = tf.function(loop)((start, 0.0, 0.0), usual(device.records()))
        return {"delta": start - weights, "count": count, "loss": loss}

    return client


def test_a_loop_on_an_iterator_is_lowered_unless_it_can_break(bench):
    both(bench, make_plan(iterating(to_the_end)))
    built = bench.build(make_plan(iterating(until_four)))
    assert built.notes["plan"]["path"] == "whole graph"
    assert sorted(play(built)[1].example_count) == [0, 2, 6, 6]


def test_branches_and_inner_loops_are_lowered(bench):
    def twice_if_large(state, batch):
        times = tf.cond(tf.reduce_sum(batch["y"]) > 0, lambda: 2, lambda: 1)
        return tf.while_loop(
            lambda i, _: i < times, lambda i, s: (i + 1, step(s, batch)), (0, state)
        )[1]

    _, conclusion, _ = both(bench, make_plan(client_on(usual, twice_if_large)))
    assert 18 < conclusion.aggregate["count"] < 36


def test_an_unknown_pipeline_runs_whole_and_says_why(bench, caplog):
    positive = client_on(lambda d: usual(d).filter(lambda batch: batch["y"][0] > 0))
    with caplog.at_level(logging.INFO, "fedbeam"):
        built = bench.build(make_plan(positive))
    assert built.notes["plan"]["reason"] == "its input pipeline filters after a batch"
    assert "whole graph path, as its input pipeline filters after a batch" in caplog.text
    conclusion, outcomes = play(built)
    assert outcomes.example_count.sum() == 18 > conclusion.aggregate["count"] > 0


def test_collections_are_chosen_by_uri_and_their_statistics_added(bench):
    def client(device):
        first, second = (device.records(uri).reduce(0.0, lambda n, _: n + 1) for uri in "ab")
        return {"delta": tf.stack([first, second]), "count": 1.0, "loss": 0.0}

    store = bench.store({"c": []}, {"a": {"c": records(2)}, "b": {"c": [b"ends in zero\0"] * 5}})
    conclusion, outcomes = play(bench.build(make_plan(client), store))
    assert conclusion.aggregate["delta"].tolist() == [2, 5]
    assert (outcomes.example_count[0], outcomes.example_size_bytes[0]) == (7, 2 * SIZE + 5 * 13)
    with pytest.raises(InputError, match="reads collection 'b', which the data lacks"):
        bench.build(make_plan(client), bench.store({"c": []}, {"a": {"c": records(2)}}))


def test_bad_clients_fail_alone_and_only_on_what_they_read(bench):
    clients = {
        "fine": records(6),
        "garbage": [b"\xff\xfe not an example"],
        "short": [record([1], 1)],
        "late garbage": [*records(6), b"\xff"],
        "infinite": [record([np.inf, 1], 1)],
    }
    plan = make_plan(client_on(lambda d: usual(d).take(2)))
    built, conclusion, outcomes = both(bench, plan, bench.store(clients))
    failed = {name for name, status in column(built, outcomes, outcomes.status).items() if status}
    assert failed == {"garbage", "short"}
    assert set(outcomes.status) == {0, FLRunnerResult.TENSORFLOW_ERROR}
    assert column(built, outcomes, outcomes.messages)["garbage"].startswith("Could not parse")
    assert column(built, outcomes, outcomes.metrics["non_finite"])["infinite"] == 1
    assert (conclusion.aggregate["count"], conclusion.metrics["non_finite"]) == (13, 1)


@pytest.mark.parametrize("options", [{}, PLAIN])
def test_an_assertion_fails_its_client_on_the_lowered_path(bench, options):
    def checked(state, batch):
        tf.debugging.assert_less(batch["y"], 100.0, "y is too large")
        return step(state, batch)

    store = bench.store({"fine": records(3), "large": [record([1, 1], 500)] * 3})
    built = bench.build(make_plan(client_on(usual, checked)), store, options)
    conclusion, outcomes = play(built)
    assert built.notes["plan"]["path"] == "lowered"
    assert "y is too large" in column(built, outcomes, outcomes.messages)["large"]
    assert conclusion.aggregate["count"] == 3


def noisy(seed=None):
    def each(state, batch):
        noise = tf.raw_ops.RandomUniform(
            shape=tf.shape(batch["y"]), dtype=tf.float32, seed=seed or 0, seed2=seed or 0
        )
        return state[0], state[1] + 1, state[2] + tf.reduce_sum(noise)

    return make_plan(client_on(usual, each))


def test_unseeded_ops_repeat_by_seed_and_differ_by_round_and_client(bench):
    store = bench.store({"a": records(7), "b": records(7)})
    built, _, outcomes = both(bench, noisy(), store)
    first = outcomes.metrics["loss"].tolist()
    assert play(built, blocks=[[1]])[1].metrics["loss"].tolist() == first[1:]
    later = play(built, round=2)[1].metrics["loss"].tolist()
    other = play(bench.build(noisy(), store, seed=1))[1].metrics["loss"].tolist()
    assert len({*first, *later, *other}) == 6


def test_an_op_with_its_own_seed_gives_what_a_fresh_tensorflow_gives(bench):
    with tf.Graph().as_default(), v1.Session() as session:
        size = v1.placeholder(tf.int32, [1])
        noise = tf.raw_ops.RandomUniform(shape=size, dtype=tf.float32, seed=5, seed2=5)
        expected = sum(session.run(noise, {size: [n]}).sum() for n in (3, 3, 1))
    _, _, outcomes = both(bench, noisy(5), bench.store({"a": records(7), "b": records(7)}))
    np.testing.assert_allclose(outcomes.metrics["loss"], expected, rtol=1e-6)


def test_shuffles_and_other_random_ops_follow_the_seed(bench):
    def client(device):
        upload = client_on(lambda d: usual(d.shuffle(100)))(device)
        return upload | {"count": tf.random.shuffle(tf.range(1e4))[0]}

    built = bench.build(make_plan(client), bench.store({"a": records(10)}))
    first, again, second = (play(built, round=round)[0].aggregate for round in (1, 1, 2))
    for name in "loss", "count":
        assert first[name] == again[name] != second[name]


def counting_in_a_variable(device):
    seen = tf.Variable(0.0)
    known = tf.cast(v1.is_variable_initialized(seen), tf.float32)
    with tf.control_dependencies([known]):
        count = seen.assign(device.records().reduce(0.0, lambda n, _: n + 1))
    return {"delta": device.weights(), "count": count, "loss": known}


def test_no_state_outlives_a_client_and_the_policy_says_so(bench, caplog):
    plan = make_plan(counting_in_a_variable)
    conclusion, _ = play(bench.build(plan))
    assert (conclusion.aggregate["count"], conclusion.aggregate["loss"]) == (18, 0)
    assert "VarHandleOp" in caplog.text
    caplog.clear()
    bench.build(plan, options={"external_state_policy": "IGNORE"})
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    with pytest.raises(InputError, match="external_state_policy is FAIL"):
        bench.build(plan, options={"external_state_policy": "FAIL"})


@pytest.mark.parametrize("options", [PLAIN, WHOLE])
def test_a_table_of_whole_numbers_feeds_float_features(bench, options):
    store = bench.store({"a": pa.table({"x": [[1, 2]], "y": [3]})})
    conclusion, _ = play(bench.build(make_plan(), store, options))
    np.testing.assert_allclose(conclusion.state["server/weights"], [0.3, 0.6], rtol=1e-6)


def test_the_fastest_runner_is_recorded(bench):
    options = {"optimization_options": {"map_vectorization": {"use_choose_fastest": True}}}
    built = bench.build(make_plan(), options=options)
    clients = built.training.clients
    assert clients.runner is clients.lowered.runners[built.notes["plan"]["runner"]]


def recurrent_step(state, batch):
    """An embedding, a convolution and a loop over time, with their gradients."""
    weights, count, loss = state
    with tf.GradientTape() as tape:
        tape.watch(weights)
        table = tf.reshape(tf.tile(weights + 0.1, [8]), [8, 2]) * tf.range(8.0)[:, None] / 8
        words = tf.gather(table, tf.cast(tf.abs(batch["x"]), tf.int32))
        seen = tf.nn.conv2d(words[..., None], tf.reshape(weights + 1, [1, 2, 1, 1]), 1, "SAME")
        hidden = tf.scan(
            lambda h, x: tf.tanh(h * weights + x), tf.transpose(seen[..., 0], [1, 0, 2])
        )
        error = tf.reduce_sum((tf.reduce_sum(hidden[-1], 1) - batch["y"]) ** 2)
    return weights - 0.01 * tape.gradient(error, weights), count + 1, loss + error


@pytest.mark.parametrize("convert", [lambda plan: plan, with_tflite], ids=["graphdef", "tflite"])
def test_a_deeper_model_agrees_and_an_index_out_of_range_fails_its_client(bench, convert):
    store = bench.store({"fine": records(10), "out of range": [record([99, 1], 1)] * 3})
    plan = convert(make_plan(client_on(usual, recurrent_step)))
    built, conclusion, outcomes = both(bench, plan, store, options={})
    assert column(built, outcomes, outcomes.succeeded) == {"fine": True, "out of range": False}
    assert np.abs(conclusion.aggregate["delta"]).min() > 0


@pytest.mark.parametrize("options", [{}, WHOLE])
def test_a_store_that_is_damaged_during_a_run_stops_it(bench, options):
    store = bench.store()
    built = bench.build(make_plan(), store, options)
    next(pathlib.Path(store.path).glob("*.arrows")).unlink()
    with pytest.raises(RunError, match="missing or damaged"):
        play(built)
