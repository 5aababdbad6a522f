"""Our messages against the originals: each field has the same number, type and repetition."""

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, duration_pb2
from google.protobuf.descriptor import FieldDescriptor
from grpc_tools import protoc
from tensorflow.core.example import example_pb2 as tf_example
from tensorflow.core.framework import graph_pb2 as tf_graph
from tensorflow.core.framework import tensor_pb2 as tf_tensor
from tensorflow.core.protobuf import saver_pb2, struct_pb2

from fedbeam.protos import (
    benchmark_pb2,
    dataset_options_pb2,
    example_pb2,
    fl_runner_pb2,
    graph_pb2,
    tensor_pb2,
)

# What the FLRunner's file imports from the rest of its project.
ENGINE = """syntax = "proto3"; package fcp.client.engine;
enum PhaseOutcome { PHASE_OUTCOME_UNDEFINED = 0; COMPLETED = 1; INTERRUPTED = 2; ERROR = 3; }"""
WIDENED = {"autotune_ram_budget": FieldDescriptor.TYPE_INT32}
"""An int64 here, which reads and writes every int32 as an int32 does."""


def differences(ours, theirs, complete, seen):
    """With `complete`, we must also have all of their fields."""
    if ours.full_name in seen:
        return
    seen.add(ours.full_name)
    for original in theirs.fields:
        if complete and original.name not in ours.fields_by_name and "TensorProto" not in ours.name:
            yield f"{ours.name} lacks {original.name}"
    for field in ours.fields:
        original = theirs.fields_by_name[field.name]
        mine = field.number, WIDENED.get(field.name, field.type), field.is_repeated
        lost = original.has_presence and not field.has_presence
        if lost or mine != (original.number, original.type, original.is_repeated):
            yield f"{ours.name}.{field.name}"
        elif field.message_type:
            yield from differences(field.message_type, original.message_type, complete, seen)
        elif field.enum_type:
            values = [{(v.name, v.number) for v in f.enum_type.values} for f in (field, original)]
            if not (values[0] <= values[1] or values[0] >= values[1]):
                yield f"{field.enum_type.name}"


@pytest.mark.parametrize(
    ("ours", "theirs", "complete"),
    [
        (tensor_pb2.TensorSpecProto, struct_pb2.TensorSpecProto, True),
        (tensor_pb2.SaverDef, saver_pb2.SaverDef, True),
        (example_pb2.Example, tf_example.Example, True),
        (tensor_pb2.TensorProto, tf_tensor.TensorProto, False),
        (graph_pb2.GraphDef, tf_graph.GraphDef, False),
    ],
)
def test_tensorflows_messages(ours, theirs, complete):
    assert list(differences(ours.DESCRIPTOR, theirs.DESCRIPTOR, complete, set())) == []


def test_the_fields_that_we_leave_out_survive():
    graph = tf_graph.GraphDef(versions={"producer": 7}, node=[{"attr": {"a": {"f": 0.5}}}])
    ours = graph_pb2.GraphDef.FromString(graph.SerializeToString())
    assert tf_graph.GraphDef.FromString(ours.SerializeToString()) == graph


def compiled(source, folder):
    known = descriptor_pb2.FileDescriptorSet()
    for file in (duration_pb2.DESCRIPTOR, *tf_tensor.DESCRIPTOR.dependencies, tf_tensor.DESCRIPTOR):
        file.CopyToProto(known.file.add())
    (folder / "known").write_bytes(known.SerializeToString())
    (folder / "fcp/client/engine").mkdir(parents=True)
    (folder / "fcp/client/engine/engine.proto").write_text(ENGINE)
    (folder / "original.proto").write_text(source[source.index("syntax =") :])
    flags = [f"-I{folder}", f"--descriptor_set_in={folder}/known", "--include_imports"]
    assert protoc.main(["protoc", *flags, f"-o{folder}/out", "original.proto"]) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((folder / "out").read_bytes()).file:
        pool.Add(file)
    return pool.FindFileByName("original.proto")


@pytest.mark.parametrize("module", [benchmark_pb2, dataset_options_pb2, fl_runner_pb2])
def test_the_original_files(shared, tmp_path, module):
    name = module.DESCRIPTOR.name.rpartition("/")[2]
    original = compiled((shared / "seeds" / f"{name}.txt").read_text(), tmp_path)
    assert original.message_types_by_name
    for name, theirs in original.message_types_by_name.items():
        assert list(differences(getattr(module, name).DESCRIPTOR, theirs, True, set())) == []
