"""Turns a TFLite flatbuffer, Flex ops included, into a TensorFlow GraphDef."""
