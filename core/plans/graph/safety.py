"""A plan is a program. This refuses the ops through which it could reach outside its run."""

import re
from collections.abc import Collection, Iterable

from fedbeam.core.errors import InputError
from fedbeam.core.internals.tensorflow_api import registered_op
from fedbeam.core.plans.graph.graph_defs import MAIN, Graph, node_name
from fedbeam.protos.graph_pb2 import AttrValue, NodeDef

CHECKPOINT_OPS = ("RestoreV2", "Restore", "RestoreSlice", "SaveSlices", "SaveV2", "Save")
SERVED_OPS = (*CHECKPOINT_OPS, "ExternalDataset", "CreateTaskEligibilityInfo")
"""These never reach TensorFlow: see `hosting`."""

# TensorFlow marks ops with side effects as stateful. Those are refused unless listed here.
_HARMLESS = re.compile(
    r"""
    If | While | Case | StatefulPartitionedCall | Assert | CheckNumerics(V2)? | Print
    | Var(HandleOp|IsInitializedOp|iable(V2|Shape)?) | \w*VariableOp | Resource\w+
    | Destroy(ResourceOp|TemporaryVariable) | TemporaryVariable | DisableCopyOnRead
    | Mutex(V2|Lock) | ConsumeMutexLock | TensorArray\w* | Stack\w* | Empty
    | \w*HashTable\w* | LookupTable\w+ | InitializeTable(V2|FromDataset)?
    | Random\w+ | \w*TruncatedNormal | Multinomial | \w+CandidateSampler | Rng\w+
    | Stateful(Uniform|StandardNormal|RandomBinomial)\w* | SampleDistortedBoundingBox(V2)?
    | (Anonymous|Dummy|Delete)(Iterator|MemoryCache|(Random)?SeedGenerator)(V\d)?
    | (OneShot|Make)?Iterator(V2|GetNext\w*)? | DatasetToSingleElement | DatasetCardinality
    | (Reduce|Range|Tensor|TensorSlice|SparseTensorSlice|Generator|Shuffle|Cache)Dataset(V\d)?
    | ShuffleAndRepeatDatasetV2 | GroupByReducerDataset | ListDataset | \w+StringHandle(V2)?
    | StatelessRandomGetAlg | DeepCopy | GuaranteeConst | DeviceIndex | \w+Sparse\w+TensorsMap
    """,
    re.VERBOSE,
)
# The ops that reach outside although they are not marked as stateful.
_HARMFUL = re.compile(
    r"""
    _\w+ | \w*Py[Ff]unc\w* | \w*File\w* | \w*Reader\w* | Snapshot\w+ | \w*DataService\w*
    | \w*(Sql|LMDB|CSV|TFRecord|TextLine|FixedLengthRecord|Sleep|Save|Load)Dataset\w*
    | DatasetFromGraph | DatasetToTFRecord | RegisterDataset\w* | ImmutableConst | Abort
    | Debug\w+ | Remote\w+ | \w*Rpc\w* | Xla\w+ | \w*TPU\w* | TRT\w+ | BatchFunction | Unbatch
    | GenerateVocabRemapping | LoadAndRemapMatrix | MergeV2Checkpoints | RecordInput | Mlir\w+
    """,
    re.VERBOSE,
)
_CONSOLE = (b"", b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def check_ops(graph: Graph, paths: Iterable[str], allowed: Collection[str]) -> None:
    """Raises one InputError that names every offending op. `paths` are the fed file names."""
    ops = {node.op for _, node in graph} - graph.functions.keys() - set(SERVED_OPS)
    if unknown := sorted(op for op in ops if registered_op(op) is None):
        raise InputError(f"the plan has ops that TensorFlow lacks: {', '.join(unknown)}")
    if MAIN in graph.functions:
        raise InputError("the plan has a function with no name")
    if shadowed := sorted(n for n in graph.functions if n in SERVED_OPS or registered_op(n)):
        raise InputError(f"the plan has a function with the name of the op {shadowed[0]}")
    refused = {
        node.op
        for scope, node in graph
        if node.op in ops and node.op not in allowed and _reaches_outside(graph, scope, node)
    }
    if refused:
        raise InputError(
            f"the plan has ops that can reach files, the network, Python or the clock: "
            f"{', '.join(sorted(refused))}. If you trust it, name them in allow_ops"
        )
    fed = set(map(node_name, paths))
    for scope, node in graph.find(CHECKPOINT_OPS):
        file = graph.source(scope, node.input[0])
        if file.node and file.op == "Const" and not (file.scope == MAIN and file.node.name in fed):
            raise InputError(
                f"the plan's {node.op} names the file {graph.constant(scope, node.input[0])}, "
                "which is not among its declared inputs and outputs"
            )


def _reaches_outside(graph: Graph, scope: str, node: NodeDef) -> bool:
    def string_attr(attr: str) -> bytes:
        """An attr that a function's caller fills in could be anything, so it reads as unknown."""
        value = node.attr.get(attr, AttrValue(s=b""))
        return value.s if value.HasField("s") else b"unknown"

    if node.op == "PrintV2":
        return string_attr("output_stream") not in _CONSOLE
    if node.op in ("DecodeProtoV2", "EncodeProto"):
        return not (string_attr("descriptor_source") or b"local://").startswith(
            (b"local://", b"bytes://")
        )
    if node.op.startswith("CacheDataset"):
        file = graph.constant(scope, node.input[1])
        return file is None or any(file.flat)
    if _HARMFUL.fullmatch(node.op) or string_attr("vocab_file"):
        return True
    return registered_op(node.op).is_stateful and not _HARMLESS.fullmatch(node.op)
