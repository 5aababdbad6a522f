"""Sets TensorFlow up for running blocks. Importing this module does not import TensorFlow."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Callable

from fedbeam.core import imports
from fedbeam.core.quiet import native_output_dropped
from fedbeam.protos.dataset_options_pb2 import Options

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_KERAS_EXTRAS = {
    "keras.src.utils.audio_dataset_utils": {
        "signal": "scipy.signal",
        "wavfile": "scipy.io.wavfile",
    },
    "keras.src.visualization.plot_image_gallery": {"plt": "matplotlib.pyplot"},
    "keras.src.visualization.plot_bounding_box_gallery": {"patches": "matplotlib.patches"},
}
"""What Keras imports for audio and plots, which takes over a second: by module, and by its name."""


def configure(options: Options) -> None:
    """Best called before TensorFlow is imported, which is when it chooses its kernels.

    Each operation gets one thread unless the options say otherwise, because blocks already fill
    the cores, and because how a product is split among threads changes its rounding.
    """
    intra_op = max(options.threading_options.max_intra_op_parallelism, 1)
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(intra_op)
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
    if "tensorflow" not in sys.modules:  # Else it has chosen, and workers must choose the same.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It warns of every fifth trace.


def load_tensorflow(options: Options) -> None:
    """Imports it without the notices that its libraries write straight to standard error.

    Keras's extras are hidden from it meanwhile, and then given to it to import on first use.
    """
    configure(options)
    if "tensorflow" in sys.modules:
        return
    # Keras imports scikit-learn where it is installed, and that cannot do without scipy.sparse.
    sparse = [] if imports.is_available("sklearn") else ["scipy.sparse"]
    show = imports.hide("scipy.signal", "matplotlib", *sparse)
    try:
        with native_output_dropped(), imports.uncollected():
            import tensorflow as tf

            tf.config.list_physical_devices()  # Looking for a GPU has its own notices.
    finally:
        show()
    from keras.src.utils.module_utils import LazyModule

    for user, extras in _KERAS_EXTRAS.items():
        for name, module in extras.items():
            setattr(sys.modules[user], name, LazyModule(module, required_attr="__name__"))


def private_pool() -> int:
    """Has each later session make its own pool of threads, and gives the size for it.

    TensorFlow reads TF_OVERRIDE_GLOBAL_THREADPOOL once, which a caller who built a model first has
    already made it do. So this clears the flag that the variable stands for, where it is exported.
    """
    with contextlib.suppress(KeyError, OSError, ValueError):
        library = sys.modules["tensorflow.python._pywrap_tensorflow_internal"].__file__
        flag = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
        ctypes.c_bool.in_dll(ctypes.CDLL(library), flag).value = False
    return int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1))


def _glibc(name: str) -> Callable[..., int] | None:
    """A function of the C library, or None where it has none of that name."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def release_memory() -> None:
    """Returns freed memory to the system, where the C library keeps it. Compiling leaves much."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def keep_freed_memory() -> None:
    """Has glibc serve large blocks from its heap, and keep them, for the rest of the process.

    Left to adapt its thresholds, it runs a plan's steps up to a third slower, as it happens.
    """
    if tune := _glibc("mallopt"):
        tune(_M_TRIM_THRESHOLD, 128 << 20)
        tune(_M_MMAP_THRESHOLD, 32 << 20)
