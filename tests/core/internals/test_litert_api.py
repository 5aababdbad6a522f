"""Fails when LiteRT moves or changes the private interface behind a function."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from fedbeam.core.internals import litert_api


def test_main_signature_names_the_tensors_that_invoke_reads_and_writes():
    function = tf.function(lambda a, b: {"difference": a - b}, autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([1]), tf.TensorSpec([1]))
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    interpreter = Interpreter(model_content=flatbuffer)
    interpreter.allocate_tensors()
    signature = litert_api.main_signature(interpreter)
    interpreter.set_tensor(signature.inputs["a"], np.float32([5]))
    interpreter.set_tensor(signature.inputs["b"], np.float32([3]))
    interpreter.invoke()
    assert interpreter.get_tensor(signature.outputs["difference"]).tolist() == [2]
