"""Makes TFLite models, with the converter or operator by operator, and runs them both ways."""

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tensorflow.python.eager import context

from fedbeam.core.lifting.lift import lift


def floats(*shape):
    return np.random.default_rng([7, *shape]).normal(size=shape).astype(np.float32)


def convert(function, arguments, open_batch=0, root=None):
    """The flatbuffer, and the function's own flat results. Inputs and outputs keep their order.

    The first `open_batch` arguments get an unknown first dimension.
    """
    specs = [
        tf.TensorSpec((None, *a.shape[1:]) if i < open_batch else a.shape, a.dtype, f"x{i:03}")
        for i, a in enumerate(arguments)
    ]

    def flat(*tensors):
        return {f"y{i:03}": y for i, y in enumerate(tf.nest.flatten(function(*tensors)))}

    traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], root or tf.Module())
    converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    converter._experimental_lower_tensor_list_ops = not open_batch
    model = schema.ModelT.InitFromPackedBuf(converter.convert(), 0)
    signature, main = model.signatureDefs[0], model.subgraphs[0]
    main.inputs, main.outputs = (
        [entry.tensorIndex for entry in sorted(side or (), key=lambda entry: entry.name)]
        for side in (signature.inputs, signature.outputs)
    )
    results = traced(*map(tf.constant, arguments))
    return pack(model), [results[name].numpy() for name in sorted(results)]


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class Model:
    """A flatbuffer of one subgraph, for what the converter seldom or never writes."""

    def __init__(self):
        self.main = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=b"main")
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.main], buffers=[schema.BufferT()]
        )

    def tensor(self, shape, dtype="float32", scale=None, zero_point=0, **fields):
        fields.setdefault("name", f"t{len(self.main.tensors)}")
        tensor = schema.TensorT(
            shape=[abs(size) for size in shape],
            shapeSignature=list(shape),
            type=getattr(schema.TensorType, str(dtype).upper()),
            hasRank=True,
            **fields,
        )
        if scale:
            tensor.quantization = schema.QuantizationParametersT(
                scale=[scale], zeroPoint=[zero_point]
            )
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def input(self, shape, dtype="float32", **fields):
        self.main.inputs.append(self.tensor(shape, dtype, **fields))
        return self.main.inputs[-1]

    def output(self, shape, dtype="float32", **fields):
        self.main.outputs.append(self.tensor(shape, dtype, **fields))
        return self.main.outputs[-1]

    def constant(self, array, **fields):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(array.shape, array.dtype, buffer=len(self.model.buffers) - 1, **fields)

    def op(self, name, inputs, outputs, options=None):
        """A name that is no builtin's is a custom code, and then `options` are bytes."""
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode, operator.customOptions = name, list(options or b"")
        elif options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.model.operatorCodes.append(code)
        self.main.operators.append(operator)

    def pack(self):
        return pack(self.model)


def run_lifted(flatbuffer, arguments):
    lifted = lift(flatbuffer)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(lifted.graph_def, name="")
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        feeds = dict(zip(lifted.inputs.values(), arguments, strict=True))
        return session.run((lifted.outputs, lifted.targets), feeds)[0]


def run_compiled(flatbuffer, arguments):
    lifted = lift(flatbuffer)
    for function in lifted.graph_def.library.function:
        context.context().add_function_def(function)

    @tf.function(jit_compile=True, autograph=False)
    def run(*tensors):
        feeds = dict(zip(lifted.inputs.values(), tensors, strict=True))
        return tf.import_graph_def(lifted.graph_def, feeds, lifted.outputs)

    return [result.numpy() for result in run(*map(tf.constant, arguments))]


def run_litert(flatbuffer, arguments):
    interpreter = Interpreter(
        model_content=flatbuffer,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, argument in zip(indices, arguments, strict=True):
        interpreter.resize_tensor_input(index, argument.shape)
    interpreter.allocate_tensors()
    for index, argument in zip(indices, arguments, strict=True):
        interpreter.set_tensor(index, argument)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def assert_close(actual, expected):
    assert expected
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=f"output {place}", strict=True)


def lifted_ops(flatbuffer):
    graph = lift(flatbuffer).graph_def
    inner = [node for function in graph.library.function for node in function.node_def]
    return [node.op for node in (*graph.node, *inner)]
