import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from examples.plan import tiny_plan
from examples.plan.tiny_plan import STATE, UPLOAD, v1
from fedbeam.core.errors import InputError
from fedbeam.core.plans.privacy.server_noise import ServerNoise
from fedbeam.core.plans.privacy.stated import multiplier
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.tensor_pb2 import DT_INT32
from tests.core.plans.building import (
    PLAIN,
    WHOLE,
    by_hand,
    column,
    federated_sum,
    make_plan,
    play,
    records,
    server_v2,
    spec,
)

COUNTS = (0, 2, 6, 10)


def two_stages(saves_accumulators=True):
    """As in Android's samples, uploads add into the variables that a merge then reads from."""
    plan = tiny_plan.server()
    phase = plan.phase[0].server_phase
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(plan.server_graph_bytes.value), name="")
        adds, zeros = [], [graph.get_operation_by_name(phase.phase_init_op)]
        for name in UPLOAD:
            upload, partial = (graph.get_tensor_by_name(f"{name}{n}:0") for n in ("", "_1"))
            value = tf.raw_ops.ReadVariableOp(resource=upload, dtype=tf.float32)
            adds.append(tf.raw_ops.AssignAddVariableOp(resource=partial, value=value))
            zeros.append(graph.get_operation_by_name(f"{name}_1/Assign"))
        phase.aggregate_into_accumulators_op = tf.group(adds).name
        phase.phase_init_op = tf.group(zeros).name
    plan.server_graph_bytes.Pack(graph.as_graph_def())
    if saves_accumulators:
        phase.write_accumulators.CopyFrom(phase.write_intermediate_update)
    phase.write_intermediate_update.CopyFrom(phase.read_intermediate_update)
    return plan


@pytest.mark.parametrize(
    "server", [tiny_plan.server, two_stages, lambda: two_stages(False), server_v2]
)
def test_rounds_match_numpy_however_blocks_are_cut(bench, server):
    overrides = {"learning_rate": 0.5}
    built = bench.build(bench.source(make_plan(server=server()), overrides=overrides))
    assert built.training.server.terms is not None
    state, weights = None, np.zeros(2)
    for round, blocks in enumerate([[[0, 1, 2, 3]], [[0], [1], [2], [3]], [[3, 1], [0, 2]]], 1):
        deltas, losses = zip(*(by_hand(weights, count) for count in COUNTS), strict=True)
        weights = weights - 0.5 * sum(deltas) / 18
        conclusion, _ = play(built, state, round, blocks)
        state = conclusion.state
        np.testing.assert_allclose(state["server/weights"], weights, rtol=1e-5)
        assert conclusion.metrics["loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)
    assert built.training.conclude(state, None, 4).state is state


@pytest.mark.parametrize(
    ("add", "expected"), [(tf.maximum, 10), (lambda total, upload: total + upload + 1, 18 + 4 + 1)]
)
def test_an_aggregator_that_does_more_than_add_sees_each_upload(bench, add, expected):
    def keep_count(state, sums):
        return {"server/learning_rate": sums["count"]}, {}

    built = bench.build(make_plan(server=tiny_plan.server(update=keep_count, add=add)))
    assert built.notes["plan"]["path"] == "lowered"
    assert play(built)[0].state["server/learning_rate"] == expected


@pytest.mark.parametrize("options", [PLAIN, WHOLE])
def test_a_weighted_mean_rejects_the_upload_of_weight_zero(bench, options):
    mean = federated_sum("loss") | {"intrinsic_uri": "federated_weighted_mean"}
    mean["intrinsic_args"].append({"input_tensor": spec("count")})
    server = server_v2([federated_sum("delta"), federated_sum("count"), mean])
    built = bench.build(make_plan(server=server), options=options)
    conclusion, outcomes = play(built)
    expected = sum(by_hand(np.zeros(2), count)[1] * count for count in COUNTS) / 18
    assert conclusion.aggregate["all/loss"] == pytest.approx(expected, rel=1e-5)
    statuses = column(built, outcomes, outcomes.status)
    assert {name: status for name, status in statuses.items() if status} == {
        "has 0": FLRunnerResult.INVALID_ARGUMENT
    }


PRIVATE = STATE | {
    "server/noise": np.zeros(4000, np.float32),
    "server/sum/stddev": np.array(3, np.float32),
    "server/sum/l2_norm_clip": np.array(2, np.float32),
}


def noisy_server(draw=lambda state: tf.random.normal([4000])):
    def update(state, sums):
        return {"server/noise": draw(state) * state["server/sum/stddev"]}, {}

    return tiny_plan.server(PRIVATE, update)


def test_the_servers_noise_repeats_is_fresh_each_round_and_comes_with_no_uploads(bench):
    source = bench.source(make_plan(server=noisy_server()), PRIVATE)
    phases = [bench.build(source, options=WHOLE, seed=seed).training for seed in (0, 0, 1)]
    second = phases[0].conclude(PRIVATE, None, 2).state["server/noise"]
    first, again, other = (each.conclude(PRIVATE, None, 1).state["server/noise"] for each in phases)
    assert first.tobytes() == again.tobytes()
    assert not {*first[:100]} & {*second} and not {*first[:100]} & {*other}
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert scipy.stats.kstest(first / 3, "norm").pvalue > 0.01


def stateless(seed):
    return tf.random.stateless_normal([4000], seed)


def drawn_seed(seed=None):
    return tf.random.uniform([2], maxval=2**62, dtype=tf.int64, seed=seed)


@pytest.mark.parametrize(
    ("draw", "fresh"),
    [
        (lambda state: tf.random.normal([4000], seed=1), False),
        (lambda state: stateless([1, 2]), False),
        (lambda state: tf.function(stateless, autograph=False)(tf.constant([1, 2])), False),
        (lambda state: stateless(tf.cast(state["server/weights"], tf.int64)), False),
        (lambda state: stateless(drawn_seed(seed=1)), False),
        (lambda state: stateless(drawn_seed()), True),
        (lambda state: tf.function(stateless, autograph=False)(drawn_seed()), True),
    ],
)
def test_only_noise_that_is_fresh_each_round_can_have_an_epsilon(bench, draw, fresh):
    plan = make_plan(server=noisy_server(draw))
    source = bench.source(plan, PRIVATE)
    server = bench.build(source, options=WHOLE).training.server
    first, second = (server.conclude(PRIVATE, None, n).state["server/noise"] for n in (1, 2))
    assert (first.tobytes() != second.tobytes()) == fresh
    flaw = ServerNoise(plan).privacy_flaw()
    assert not flaw if fresh else "seeds its own noise" in flaw


def test_a_plans_metric_does_not_replace_a_column_of_the_run(bench):
    def update(state, sums):
        return tiny_plan.average(state, sums)[0], {"round": sums["count"] + 1}

    conclusion, _ = play(bench.build(make_plan(server=tiny_plan.server(update=update))))
    assert conclusion.metrics == {"non_finite": 0, "plan/round": 19}


def test_queries_on_one_cohort_compose_and_unknown_noise_gives_no_figure():
    state = {"a/stddev": 3.0, "a/l2_norm_clip": 1.0, "b/stddev": 2.0, "b/l2_norm_clip": 0.5}
    state = {name: np.array(value) for name, value in state.items()}
    assert multiplier(state) == pytest.approx(2.4)
    assert multiplier(state | {"b/stddev": np.array(0.0)}) == 0
    assert multiplier(state | {"tree/stddev": np.array(1.0)}) is None


def with_secure_count(**scheme):
    """The count travels by secure aggregation, and the server's sum of it ends up as `count`."""
    outputs = []

    def client(device):
        upload = tiny_plan.train(device)
        outputs.append(tf.cast(upload["count"], tf.int32).name)
        return upload | {"count": 0.0}

    plan = make_plan(client)
    phases, name = plan.phase[0], outputs[0]
    phases.client_phase.tensorflow_spec.output_tensor_specs.add(**spec(name, dtype=DT_INT32))
    phases.client_phase.federated_compute.aggregations[name].secure_aggregation.SetInParent()
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(plan.server_graph_bytes.value), name="")
        fed, total = v1.placeholder(tf.int32, []), graph.get_tensor_by_name("count_2:0")
        add = tf.raw_ops.AssignAddVariableOp(resource=total, value=tf.cast(fed, tf.float32))
    plan.server_graph_bytes.Pack(graph.as_graph_def())
    read = phases.server_phase.read_aggregated_update
    read.before_restore_op = add.name
    channel = read.side_channel_tensors[name]
    channel.MergeFrom(
        type(channel)(restore_name=fed.name, secure_aggregand={"dtype": DT_INT32, **scheme})
    )
    return plan


@pytest.mark.parametrize(
    ("scheme", "options", "total", "failures"),
    [
        ({"quantized_input_bitwidth": 4}, PLAIN, 18, 0),
        ({"fixed_modulus": {"modulus": 11}}, WHOLE, 7, 0),
        ({"modulus_times_shard_size": {"base_modulus": 7}}, WHOLE, 8, 1),
    ],
)
def test_side_channels_are_summed_by_their_modulus(bench, scheme, options, total, failures):
    built = bench.build(with_secure_count(**scheme), options=options)
    conclusion, outcomes = play(built)
    assert conclusion.aggregate["count"] == total
    assert (outcomes.status == FLRunnerResult.INVALID_ARGUMENT).sum() == failures
    assert play(built, blocks=[[0, 1], [2], [3]])[0].aggregate["count"] == total


def test_an_evaluation_plan_scores_the_trained_state(bench):
    def score(device):
        weights = device.weights()
        batches = device.records().batch(5).map(tiny_plan.parse)
        count, loss = batches.reduce((0.0, 0.0), lambda s, b: tiny_plan.step((weights, *s), b)[1:])
        return {"delta": tf.zeros(UPLOAD["delta"]), "count": count, "loss": loss}

    evaluation = {"plan": {"file": bench.file(make_plan(score))}}
    built = bench.build(make_plan(), bench.store({"a": records(3)}), evaluation=evaluation)
    assert built.notes["evaluation_plan"]["path"] == "lowered"
    trained = play(built)[0].state
    metrics = play(built, trained, phase=built.evaluation)[0].metrics
    assert metrics["loss"] == pytest.approx(by_hand(trained["server/weights"], 3)[1] / 3, rel=1e-5)
    evaluation = {"plan": {"file": bench.file(make_plan(score, noisy_server()))}}
    with pytest.raises(
        InputError, match="cannot evaluate this plan: its state lacks 'server/noise'"
    ):
        bench.build(make_plan(), options=WHOLE, evaluation=evaluation)
