"""The demo: logistic regression on a generated population, with nothing to download."""

import os
from collections.abc import Sequence

from fedbeam.core import files, synthetic
from fedbeam.core.contracts import tables
from fedbeam.core.errors import InputError
from fedbeam.core.processes import guest
from fedbeam.core.programs import runtime
from fedbeam.core.results import ownership
from fedbeam.core.results.run import Run
from fedbeam.pipelines.simulating import simulate
from fedbeam.protos.dataset_options_pb2 import Options

_TASK = """\
seed: 0
data:
  files: train.parquet
  partition: {column: user}
model:
  keras: model.keras
  features: x
  label: y
  loss: sparse_categorical_crossentropy
  metrics: [accuracy]
training:
  rounds: 200
  clients_per_round: 10
  batch_size: 10
  client_optimizer: {name: sgd, learning_rate: 0.01}
evaluation: {every: 10, files: test.parquet}
"""


def demo(output: str | os.PathLike[str] = "runs/demo", beam_flags: Sequence[str] = ()) -> Run:
    """Writes a task with its data and model to `input/` in the folder, and runs it there.

    Args:
        output: A local or gs:// folder.
        beam_flags: As for `simulate`.
    """
    folder = files.absolute(output)
    inputs = files.join(folder, "input")
    task = files.join(inputs, "task.yaml")
    if not files.stat(task):
        if ownership.open_record(folder).fields:
            raise InputError(f"{folder} holds another run: choose another output folder")
        guest.call(_write_inputs, inputs)
        files.write(task, _TASK.encode())
    return simulate(task, folder, beam_flags=beam_flags)


def _write_inputs(folder: str) -> None:
    runtime.load_tensorflow(Options())
    import keras

    for name, table in zip(("train", "test"), synthetic.synthetic(), strict=True):
        tables.write_part(files.join(folder, f"{name}.parquet"), table)
    scores = keras.layers.Dense(synthetic.CLASSES, "softmax", kernel_initializer="zeros")
    with files.writing(files.join(folder, "model.keras")) as draft:
        keras.Sequential([keras.Input((synthetic.FEATURES,)), scores]).save(draft)
