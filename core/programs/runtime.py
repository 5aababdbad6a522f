"""Sets TensorFlow up for running blocks. Importing this module does not import TensorFlow."""

import logging
import sys

from fedbeam.core.processes import imports, owned
from fedbeam.core.quiet import native_output_dropped
from fedbeam.protos.dataset_options_pb2 import Options

_threads_per_operation = 1


def configure(options: Options) -> None:
    """Applies a task's threading options to the sessions that are opened from now on."""
    global _threads_per_operation
    _threads_per_operation = max(options.threading_options.max_intra_op_parallelism, 1)


def threads_per_operation() -> int:
    """One, unless the options say otherwise: how a product is split changes its rounding."""
    return _threads_per_operation


def load_tensorflow(options: Options) -> None:
    """Imports it quickly, and without the notices that it writes straight to standard error."""
    assert owned.is_owned(), "TensorFlow's work belongs in `guest.call`"
    configure(options)
    if "tensorflow" not in sys.modules:
        # Keras spends over a second on importing these for audio and plots, and can do without.
        # It also imports scikit-learn, if that is installed, which needs scipy.sparse.
        unused = ["scipy.signal", "matplotlib"]
        if not imports.is_available("sklearn"):
            unused.append("scipy.sparse")
        with imports.hidden(*unused), imports.collector_paused(), native_output_dropped():
            import tensorflow as tf

            tf.config.list_physical_devices()  # Looking for a GPU has its own notices.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It warns of every fifth trace.
