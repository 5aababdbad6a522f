"""Sets TensorFlow up for running blocks. Importing this module does not import TensorFlow."""

import os
import sys

from fedbeam.protos.dataset_options_pb2 import Options


def configure(options: Options) -> None:
    """Call before TensorFlow is imported; it changes nothing in a process that already uses it.

    Each operation gets one thread unless the options say otherwise, because blocks already fill
    the cores, and because how a product is split among threads changes its rounding.
    """
    intra_op = max(options.threading_options.max_intra_op_parallelism, 1)
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(intra_op)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")


def load_tensorflow(options: Options) -> None:
    """Imports it without the notices that its libraries write straight to standard error."""
    configure(options)
    if "tensorflow" in sys.modules:
        return
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        import tensorflow as tf

        tf.config.list_physical_devices()  # Looking for a GPU has its own notices.
    finally:
        os.dup2(saved, 2)
        os.close(saved)
