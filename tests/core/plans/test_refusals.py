"""Bad plans, checkpoints and data each get one clear error, before any client runs."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from examples.plan import tiny_plan
from examples.plan.tiny_plan import STATE, save, v1
from fedbeam import pipelines
from fedbeam.core.contracts import tensors
from fedbeam.core.errors import InputError
from fedbeam.core.plans import validation
from fedbeam.core.plans.describe import describe_plan
from fedbeam.core.task.plan_files import load_plan
from fedbeam.protos.plan_pb2 import Dataset
from fedbeam.protos.task_pb2 import Task
from tests.core.plans.building import WHOLE, client_on, make_plan, play, records, server_v2, usual
from tests.core.plans.test_clients import iterating, to_the_end


@pytest.fixture(scope="module")
def plan():
    return make_plan()


def test_a_plan_cut_anywhere_is_refused(bench, plan):
    content, store = plan.SerializeToString(), bench.store()
    at_a_field = len(content) - plan.client_graph_bytes.ByteSize() - 3
    for length in (0, 1, at_a_field, *range(7, len(content), len(content) // 30)):
        source = bench.source(content[:length])
        with pytest.raises(InputError, match=f"{source['file']}.*truncated"):
            bench.build(source, store)
    assert load_plan(bench.file(gzip.compress(content))) == plan
    with pytest.raises(InputError, match="truncated or corrupt gzip"):
        load_plan(bench.file(gzip.compress(content)[:-20]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server/weights": None}, "it lacks 'server/weights'"),
        (
            {"server/weights": np.zeros(3, "f4")},
            r"as float32\[3\], where the plan needs float32\[2\]",
        ),
        ({"server/weights": np.zeros(2)}, "as float64"),
    ],
)
def test_a_wrong_checkpoint_names_the_entry(bench, plan, change, message):
    state = {name: value for name, value in (STATE | change).items() if value is not None}
    with pytest.raises(InputError, match=f"is not a checkpoint of .*{message}"):
        bench.build(bench.source(plan, state))


@pytest.mark.parametrize("server", [tiny_plan.server, server_v2])
def test_a_missing_checkpoint_is_asked_for(bench, server):
    with pytest.raises(InputError, match=r"give plan\.checkpoint"):
        bench.build({"file": bench.file(make_plan(server=server()))})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"learning_rate": 1e39}, "cannot be 1e"),
        ({"learning_rate": 1, "server/learning_rate": 2}, "the same entry"),
        ({"0": 1}, "to set all of server/bias/0, name it"),
        ({"noise_multiplier": 1}, "has no effect: set stddev"),
    ],
)
def test_a_bad_override_is_refused(bench, override, message):
    more = ("server/bias/0", "server/dp_event/noise_multiplier")
    state = STATE | {name: np.zeros((), "f4") for name in more}
    source = bench.source(make_plan(server=tiny_plan.server(state)), state, overrides=override)
    with pytest.raises(InputError, match=f"^plan.overrides: .*{message}"):
        bench.build(source)


def test_a_wrong_checkpoint_is_found_before_the_data_is_sharded(bench, plan):
    data = Dataset(client_data=[{"client_id": "a", "example": records(2)}])
    task = {
        "data": {"files": bench.file(data), "format": "dataset"},
        "plan": bench.source(plan, {}),
    }
    with pytest.raises(InputError, match="is not a checkpoint of"):
        pipelines.simulate(task, bench.folder / "run")
    assert not (bench.folder / "run/store").exists()


def test_an_evaluation_plan_that_would_never_see_the_trained_weights(bench, plan):
    other = {"model/weights_": STATE["server/weights"], "server/learning_rate": np.ones((), "f4")}
    scoring = make_plan()
    graph = scoring.server_graph_bytes
    graph.value = graph.value.replace(b"server/weights", b"model/weights_")
    with pytest.raises(InputError, match="would score the same weights after every round"):
        bench.build(plan, evaluation={"plan": bench.source(scoring, other)})


def test_a_feature_that_the_data_lacks_or_has_as_another_type(bench, plan):
    table = pa.table({"x": [[1.0, 2.0]], "Y": [1.0]})
    task = Task(plan=bench.source(plan), data={"files": ["any"]})
    with pytest.raises(InputError, match=r"parses 'y' \(float32\[\]\), which no .*mean 'Y'"):
        validation.check_features(task, table.schema)
    with pytest.raises(InputError, match="parses 'y'"):
        bench.build(plan, bench.store({"a": table}))
    with pytest.raises(InputError, match=r"'y' as float32\[\], but the data has it as .*string"):
        bench.build(plan, bench.store({"a": table.append_column("y", [["one"]])}))


def test_an_endless_dataset_is_refused(bench):
    with pytest.raises(InputError, match="repeats for ever"):
        bench.build(make_plan(client_on(lambda d: usual(d).repeat())))
    with pytest.raises(InputError, match="repeats for ever"):
        bench.build(make_plan(iterating(lambda state, d: to_the_end(state, d.repeat()))))


def doing(effect):
    def client(device):
        with tf.control_dependencies([effect(device)]):
            return {name: tf.identity(value) for name, value in tiny_plan.train(device).items()}

    return make_plan(client)


def test_ops_that_reach_outside_are_refused_by_name_even_inside_functions(bench, tmp_path):
    path = str(tmp_path / "written")

    @tf.function(autograph=False)
    def effects(_):
        tf.io.write_file(path, tf.io.read_file(path))
        tf.print("text", output_stream=f"file://{path}")
        tf.numpy_function(lambda: 1, [], tf.int64, stateful=False) + tf.size(
            tf.io.matching_files(path), tf.int64
        )
        return tf.data.Dataset.range(2).cache(path).reduce(0, lambda n, _: n + 1)

    names = "CacheDataset.*, MatchingFiles, PrintV2, PyFuncStateless, ReadFile, WriteFile"
    with pytest.raises(InputError, match=names):
        bench.build(doing(lambda device: effects(device.token)))
    with pytest.raises(InputError, match=r"SaveSlices names the file .*written"):
        bench.build(doing(lambda _: save(path, {"a": 1.0})))
    assert not (tmp_path / "written").exists()


def test_a_computed_path_names_no_real_file(bench, tmp_path):
    path = str(tmp_path / "written")
    plan = doing(lambda _: save(tf.strings.join([path, ""]), {"a": 1.0}))
    _, outcomes = play(bench.build(plan))
    assert "not among the plan's inputs and outputs" in outcomes.messages[0]
    assert not (tmp_path / "written").exists()


def test_an_allowed_op_runs(bench, tmp_path):
    plan = doing(lambda _: tf.io.write_file(str(tmp_path / "written"), "trusted"))
    play(bench.build(bench.source(plan, allow_ops=["WriteFile"])))
    assert (tmp_path / "written").read_text() == "trusted"


def test_the_servers_graph_is_checked_too(bench, tmp_path):
    def update(state, sums):
        text = tf.io.read_file(str(tmp_path / "rate"))
        return {"server/learning_rate": tf.strings.to_number(text)}, {}

    with pytest.raises(InputError, match="ReadFile"):
        bench.build(make_plan(server=tiny_plan.server(update=update)), options=WHOLE)


def test_unknown_ops_are_all_named(bench):
    plan = make_plan()
    graph = v1.GraphDef.FromString(plan.client_graph_bytes.value)
    for node in graph.node:
        node.op = {"Sub": "Invented", "Mul": "AlsoInvented"}.get(node.op, node.op)
    plan.client_graph_bytes.Pack(graph)
    with pytest.raises(InputError, match="TensorFlow lacks: AlsoInvented, Invented"):
        bench.build(plan)
    assert describe_plan(bench.file(plan))["ops"]["Invented"] == 1


def test_a_cache_stays_in_memory_whatever_its_file_name_is_fed(bench, tmp_path):
    plan = make_plan(server=server_v2())
    step = plan.phase[0].server_phase_v2.tensorflow_spec_prepare
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(plan.server_graph_prepare_bytes.value), name="")
        name = tf.constant("")
        total = tf.data.Dataset.range(2).cache(name).reduce(0, lambda n, _: n + 1)
    plan.server_graph_prepare_bytes.Pack(graph.as_graph_def())
    step.target_node_names.append(total.op.name)
    fed = np.array(bytes(tmp_path / "cached"), object)
    step.constant_inputs[name.name].CopyFrom(tensors.to_proto(fed))
    bench.build(plan, options=WHOLE)
    assert not list(tmp_path.glob("cached*"))


def printing(tmp_path):
    """A plan with a print in a function; its client graph, the function, the call and the print."""

    @tf.function(autograph=False)
    def effect():
        tf.print("text")
        return 0

    plan = doing(lambda _: effect())
    graph = v1.GraphDef.FromString(plan.client_graph_bytes.value)
    (call,) = [node for node in graph.node if node.op == "StatefulPartitionedCall"]
    (function,) = [
        each for each in graph.library.function if each.signature.name == call.attr["f"].func.name
    ]
    (node,) = [node for node in function.node_def if node.op == "PrintV2"]
    node.attr["output_stream"].s = f"file://{tmp_path}/written".encode()
    return plan, graph, function, call.attr["f"].func, node


def test_a_file_name_that_the_caller_fills_in_is_refused(bench, tmp_path):
    plan, graph, function, called, node = printing(tmp_path)
    function.signature.attr.add(name="where", type="string")
    called.attr["where"].CopyFrom(node.attr["output_stream"])
    node.attr["output_stream"].placeholder = "where"
    plan.client_graph_bytes.Pack(graph)
    with pytest.raises(InputError, match="PrintV2"):
        play(bench.build(plan, options=WHOLE))
    assert not (tmp_path / "written").exists()


def test_a_function_with_no_name_is_refused(bench, tmp_path):
    plan, graph, function, called, _ = printing(tmp_path)
    function.signature.name = called.name = ""
    plan.client_graph_bytes.Pack(graph)
    with pytest.raises(InputError, match="a function with no name"):
        play(bench.build(plan, options=WHOLE))


def test_a_copy_is_no_dataset_snapshot(bench):
    plan = doing(lambda device: tf.raw_ops.Snapshot(input=device.weights()))
    assert play(bench.build(plan, options=WHOLE))[1].succeeded.all()
