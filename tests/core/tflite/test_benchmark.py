"""The benchmark, on models small enough that its errors can be worked out by hand."""

import subprocess
import sys

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest
from ai_edge_litert import schema_py_generated as schema
from apache_beam.testing.util import assert_that, equal_to
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.tflite.benchmark import percentile
from fedbeam.pipelines import bench_tflite
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.benchmark_pb2 import (
    ExpectedInputOutput,
    FlatBufferModelSpecProto,
    TfliteBenchmarkConfig,
)
from fedbeam.transforms.tflite import BenchmarkTflite
from tests.core.lifting.support import Model

NODES = {"x": (0, [1, 2]), "y": (1, [1, 2])}, {"sum": (2, [1, 2]), "product": (3, [1, 2])}
VALUES = {"x": [1.0, 2.0], "y": [3.0, 5.0]}, {"sum": [4.5, 7.0], "product": [3.0, 8.0]}


def sum_and_product(shape=(1, 2), dtype="float32", **quantization):
    model = Model()
    inputs = [model.input(shape, dtype, name=name, **quantization) for name in "xy"]
    for op, name in (("ADD", "sum"), ("MUL", "product")):
        options = getattr(schema, f"{op.title()}OptionsT")()
        model.op(op, inputs, [model.output(shape, dtype, name=name, **quantization)], options)
    return model.pack()


def write_config(folder, model=None, nodes=NODES, values=VALUES, runs=5):
    """With no nodes, the model is a bare file."""
    folder.mkdir(exist_ok=True)
    spec = FlatBufferModelSpecProto(model_string=model or sum_and_product())
    for side, listed in zip((spec.required_inputs, spec.required_outputs), nodes or ()):  # noqa: B905
        for name, (index, dims) in listed.items():
            side[name].MergeFrom(spec.NodeSpec(index=index, dims=dims))
    example = ExpectedInputOutput()
    for side, features in zip((example.input, example.expected_output), values, strict=True):
        for name, listed in features.items():
            kind = {float: "float_list", int: "int64_list", bytes: "bytes_list"}[type(listed[0])]
            getattr(side.features.feature[name], kind).value.extend(listed)
    (folder / "model.pb").write_bytes(spec.SerializeToString() if nodes else spec.model_string)
    (folder / "io.pb").write_bytes(example.SerializeToString())
    (folder / "config.pbtxt").write_text(
        f'tflite_model_filepath: "model.pb"\ninput_output_filepath: "io.pb"\nnum_runs: {runs}\n'
    )
    return folder / "config.pbtxt"


def errors(folder, **case):
    (row,) = bench_tflite(write_config(folder, **case), folder / "out").to_pylist()
    return row["total_error"], row["max_error"]


def test_the_table_has_latency_size_and_errors(tmp_path):
    config = write_config(tmp_path)
    for _ in range(2):
        bench_tflite(config, tmp_path / "out")
    (row,) = pq.read_table(tmp_path / "out/tflite").to_pylist()
    latencies = [row[f"latency_p{percent}_ms"] for percent in (50, 90, 95, 99)]
    assert latencies == sorted(latencies) and latencies[0] > 0 and row["load_ms"] > 0
    assert (row["model"], row["num_runs"]) == (str(config), 5)
    assert row["model_bytes"] == len(sum_and_product())
    assert (row["total_error"], row["max_error"]) == (2.5, 2)


def test_the_error_is_averaged_over_runs_that_differ(tmp_path):
    model = Model()
    x, total = model.input((1,)), model.output((1,))
    handle, before = model.tensor((), "resource"), model.tensor((1,))
    variable = schema.VarHandleOptionsT(b"", b"total")
    model.op("CALL_ONCE", [], [], schema.CallOnceOptionsT(1))
    model.op("VAR_HANDLE", [], [handle], variable)
    model.op("READ_VARIABLE", [handle], [before])
    model.op("ADD", [before, x], [total], schema.AddOptionsT())
    model.op("ASSIGN_VARIABLE", [handle, total], [])
    model.main = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
    model.model.subgraphs.append(model.main)
    model.op("VAR_HANDLE", [], [handle := model.tensor((), "resource")], variable)
    model.op("ASSIGN_VARIABLE", [handle, model.constant(np.zeros(1, np.float32))], [])
    values = {"x": [1.0]}, {"y": [0.0]}
    assert errors(tmp_path, model=model.pack(), nodes=None, values=values, runs=4) == (2.5, 4)


@given(st.integers(1, 500), st.sampled_from([50, 90, 95, 99]))
def test_a_percentile_is_the_first_time_above_that_share_of_the_runs(count, percent):
    found = percentile(np.arange(1, count + 1), percent)
    assert (found - 1) * 100 <= percent * count < found * 100


def test_integers_keep_all_their_bits(tmp_path):
    big = 2**60
    values = {"x": [big, 2], "y": [1, 5]}, {"sum": [big + 2, 7], "product": [big, 13]}
    assert errors(tmp_path, model=sum_and_product(dtype="int64"), values=values) == (4, 3)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (({"x": [1.1, 2.0], "y": [3.0, 5.0]}, VALUES[1]), (2.5, 2)),
        (({"x": [-8, -6], "y": [-4, 0]}, {"sum": [-2, 4], "product": [-4, 13]}), (3, 3)),
    ],
)
def test_quantised_tensors_take_real_values_or_stored_ones(tmp_path, values, expected):
    model = sum_and_product(dtype="int8", scale=0.5, zero_point=-10)
    assert errors(tmp_path, model=model, values=values) == expected


def test_a_wrong_string_counts_as_one(tmp_path):
    model = Model()
    inputs = [model.input((3,), "string", name="words"), model.input((2,), "int32", name="ids")]
    model.op("GATHER", inputs, [model.output((2,), "string")], schema.GatherOptionsT())
    values = {"words": [b"a", b"\xff\0", b"ccc"], "ids": [1, 2]}, {"picked": [b"\xff\0", b"a"]}
    assert errors(tmp_path, model=model.pack(), nodes=None, values=values) == (1, 1)


def test_a_nan_is_an_infinite_error_unless_it_is_expected(tmp_path):
    inputs = {"x": [np.nan, 2.0], "y": [3.0, 5.0]}
    assert errors(tmp_path, values=(inputs, VALUES[1])) == (np.inf, np.inf)
    expected = {"sum": [np.nan, 7.0], "product": [np.nan, 10.0]}
    assert errors(tmp_path, values=(inputs, expected)) == (0, 0)


@pytest.mark.parametrize("nodes", [None, ({"x": (0, [2, 1]), "y": (1, [2, 1])}, NODES[1])])
def test_an_open_dimension_follows_the_dims_or_the_feature(tmp_path, nodes):
    assert errors(tmp_path, model=sum_and_product((-1, 1)), nodes=nodes) == (2.5, 2)


def test_a_bare_file_is_timed_without_tensorflow_or_beam(tmp_path):
    (tmp_path / "m.tflite").write_bytes(sum_and_product())
    script = (
        "import sys; from fedbeam.pipelines.cli import main\n"
        "try: sys.exit(main())\n"
        "finally: assert not {'tensorflow', 'apache_beam'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "bench-tflite", "m.tflite", "--output", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (row,) = pq.read_table(tmp_path / "out/tflite").to_pylist()
    assert (row["num_runs"], row["total_error"], row["max_error"]) == (200, None, None)


def changed(pair, side, **entries):
    merged = {name: value for name, value in (pair[side] | entries).items() if value}
    return (merged, pair[1]) if side == 0 else (pair[0], merged)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"nodes": changed(NODES, 0, y=(9, []))}, r"input 'y' has index 9, .* 0 \(x\), 1 \(y\)"),
        ({"nodes": changed(NODES, 1, sum=(0, []))}, "output 'sum' has index 0"),
        ({"nodes": changed(NODES, 0, y=(0, []))}, "input 'x', index 0, .* given 2 times"),
        ({"nodes": changed(NODES, 0, y=(1, [1, 3]))}, r"'y' has dims \[1, 3\], .* shape \[1, 2\]"),
        ({"nodes": changed(NODES, 1, sum=(2, [4]))}, r"output 'sum' has dims \[4\]"),
        ({"values": changed(VALUES, 0, y=None, Y=[1.0])}, "'y' has no feature; did you mean 'Y'"),
        ({"values": changed(VALUES, 1, total=[1.0])}, "the feature 'total' is no output"),
        ({"values": changed(VALUES, 0, x=[1.0])}, "takes 2 values, but its feature has 1"),
        ({"values": changed(VALUES, 1, sum=[1.0])}, "output 'sum' .* its feature has 1"),
        ({"values": changed(VALUES, 0, x=[b"1", b"2"])}, "takes float_list, not bytes_list"),
        ({"values": changed(VALUES, 0, y=None), "nodes": None}, "input 'y', .* given 0 times"),
        ({"runs": 0}, "num_runs must be from 1"),
        ({"runs": "many"}, "not a TfliteBenchmarkConfig in text format: 3:11"),
        ({"model": b"no model"}, "model.pb is neither a .tflite file nor a spec"),
        ({"model": sum_and_product()[:300]}, "truncated or corrupt"),
        (
            {
                "model": sum_and_product(dtype="int32"),
                "values": ({"x": [1, 2**40], "y": [1, 2]}, {}),
            },
            "input 'x' is int32, which cannot hold 1099511627776",
        ),
    ],
)
def test_a_wrong_case_is_named_and_writes_nothing(tmp_path, case, message):
    with pytest.raises(InputError, match=f"config.pbtxt: .*{message}"):
        errors(tmp_path, **case)
    assert not (tmp_path / "out").exists()


def test_a_missing_or_cut_file_is_named(tmp_path):
    config = write_config(tmp_path)
    (tmp_path / "io.pb").write_bytes((tmp_path / "io.pb").read_bytes()[:-3])
    with pytest.raises(InputError, match=r"io\.pb is not a binary ExpectedInputOutput"):
        bench_tflite(config, tmp_path)
    (tmp_path / "model.pb").unlink()
    with pytest.raises(InputError, match=r"cannot read tflite_model_filepath .*model\.pb"):
        bench_tflite(config, tmp_path)


def test_an_op_that_litert_lacks_is_named(tmp_path):
    model = Model()
    model.op("MyKernel", [model.input((1,))], [model.output((1,))])
    (tmp_path / "m.tflite").write_bytes(model.pack())
    with pytest.raises(InputError, match="LiteRT has no kernel for MyKernel"):
        bench_tflite(tmp_path / "m.tflite", tmp_path)


def test_one_bad_model_among_many_costs_only_its_own_row(tmp_path):
    good = [write_config(tmp_path / name, runs=runs) for name, runs in (("a", 2), ("b", 3))]
    assert bench_tflite(good, tmp_path / "all")["num_runs"].to_pylist() == [2, 3]
    with pytest.raises(InputError, match=r"gone\.pbtxt.*2 other"):
        bench_tflite([tmp_path / "gone.pbtxt", *good], tmp_path / "some")
    assert pq.read_table(tmp_path / "some/tflite").num_rows == 2


def test_the_transform_takes_messages_and_paths(tmp_path):
    path = write_config(tmp_path)
    message = text_format.Parse(path.read_text(), TfliteBenchmarkConfig())
    message.tflite_model_filepath = str(tmp_path / "model.pb")
    message.input_output_filepath = ""

    def build(pipeline):
        rows, failed = pipeline | beam.Create([str(path), message]) | BenchmarkTflite()
        assert_that(rows | beam.Map(lambda row: row["total_error"]), equal_to([2.5, None]))
        assert_that(failed, equal_to([]), label="Failed")

    BeamRunner().run("test", build)


def test_the_wire_format_is_that_of_chromeos():
    config = TfliteBenchmarkConfig.FromString(b"\x0a\x01m\x12\x01i\x18\x07")
    assert [value for _, value in config.ListFields()] == ["m", "i", 7]
    node = b"\x0a\x01x\x12\x06\x08\x03\x12\x02\x01\x04"
    spec = FlatBufferModelSpecProto.FromString(b"\x0a\x01M\x12\x0b" + node + b"\x1a\x0b" + node)
    assert spec.model_string == b"M"
    for side in (spec.required_inputs, spec.required_outputs):
        assert (side["x"].index, side["x"].dims) == (3, [1, 4])
    example = b"\x0a\x0c\x0a\x0a\x0a\x01x\x12\x05\x1a\x03\x0a\x01\x09"
    pair = ExpectedInputOutput.FromString(b"\x0a\x0e" + example + b"\x12\x0e" + example)
    for side in (pair.input, pair.expected_output):
        assert side.features.feature["x"].int64_list.value == [9]
