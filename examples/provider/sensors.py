"""Examples from a provider, in place of files: each of 50 made-up sensors generates its own.

Run as a script, it saves the model of task.yaml.
"""

import functools
import pathlib
from collections.abc import Iterator

import numpy as np

from fedbeam import ExternalDatasetProvider
from fedbeam.protos.example_pb2 import Example

WEIGHTS = np.array([2.0, -1.0, 0.5])


def readings(sensor: int, selector: bytes) -> Iterator[Example]:
    """Serialized bytes would do as well. A plan's selector says which examples it wants."""
    random = np.random.default_rng(sensor)
    for x in random.normal(size=(20 + sensor, 3)):
        example = Example()
        example.features.feature["x"].float_list.value.extend(x)
        example.features.feature["y"].float_list.value.append(x @ WEIGHTS + random.normal(0, 0.1))
        yield example


def clients() -> dict[str, ExternalDatasetProvider]:
    return {
        f"sensor-{sensor}": ExternalDatasetProvider.from_function(
            functools.partial(readings, sensor)
        )
        for sensor in range(50)
    }


if __name__ == "__main__":
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.save(pathlib.Path(__file__).with_name("model.keras"))
