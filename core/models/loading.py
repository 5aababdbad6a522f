"""Reading, copying and writing Keras models. No code in a file is ever run."""

import contextlib
import dataclasses
import io
import json
import random
import re
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import keras

from fedbeam.core import files, randomness, user_code
from fedbeam.core.errors import InputError, summarize
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.processes import owned
from fedbeam.core.task import model_snapshot
from fedbeam.core.task.model_snapshot import KerasDefaults, ModelSnapshot
from fedbeam.protos.task_model_pb2 import Model

ENCODER_ENTRY = "fedbeam/encoder.json"
"""The preprocessing's place in the .keras archive. Keras passes over it."""

_FIRST_DEFAULTS = KerasDefaults.current()
_seeding = threading.RLock()


def load_model(config: Model, encoder: Encoder | None = None, seed: int = 0) -> keras.Model:
    """A copy of the task's model. An unbuilt one is built for the encoder, from the seed."""
    custom = _custom_objects(config)
    snapshot = None
    if user_code.is_object(config.keras):
        snapshot = ModelSnapshot.of(user_code.load(config.keras, "model.keras"))
    if owned.is_owned():  # A warm worker must not keep the settings of an earlier caller's model.
        (snapshot.keras_defaults if snapshot else _FIRST_DEFAULTS).apply()
    with _seeded(seed):
        model = _restore(snapshot, custom) if snapshot else _read(config.keras, custom)
        if encoder and not model.built:
            symbolic_outputs(model, encoder)
    return model


def trained_model(config: Model, path: str) -> keras.Model:
    """A run's model.keras, with the custom layers that its task names or its object has."""
    custom, given = _custom_objects(config), None
    if user_code.is_object(config.keras):
        with contextlib.suppress(InputError):  # It was given in another process.
            given = user_code.load(config.keras, "model.keras")
    if not isinstance(given, keras.Model):
        return _read(path, custom)
    code = model_snapshot.custom_objects_in(given)
    if "<lambda>" not in code:
        return _read(path, code | custom)
    # The lambda is taken from the user's object, and only the weights from the file.
    with _archive(path) as archive:
        model = load_model(config, Encoder.from_json(archive.read(ENCODER_ENTRY)))
    with files.local_copy(path) as copy:
        model.load_weights(copy)
    return model


def _custom_objects(config: Model) -> dict[str, Any]:
    if not config.custom_objects:
        return {}
    custom = user_code.load(config.custom_objects, "model.custom_objects")
    if not isinstance(custom, Mapping):
        raise InputError("model.custom_objects must be a mapping from name to class")
    return dict(custom)


def _read(path: str, custom_objects: dict[str, Any]) -> keras.Model:
    """The model in a .keras file, read in Keras's safe mode."""
    with _archive(path) as archive:
        if "config.json" not in archive.namelist():
            raise InputError(f"{path} is a zip archive, but holds no Keras 3 model")
    try:
        with files.open_read(path) as file:
            model = _deserialize(file, custom_objects, safe_mode=True)
    except Exception as error:
        raise InputError(f"cannot load the model in {path}: {_advice(error)}") from error
    if not isinstance(model, keras.Model):
        raise InputError(f"{path} holds a {type(model).__name__}, not a Keras model")
    return model


def save_model(model: keras.Model, encoder: Encoder, path: str) -> None:
    """Writes a .keras file that stock Keras loads, with the preprocessing inside it."""
    with files.writing(path) as draft:
        keras.saving.save_model(model, draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(ENCODER_ENTRY, encoder.to_json())


def saved_encoder(path: str, preprocess: str | Callable[..., Any] | None = None) -> Encoder:
    """The preprocessing that a run saved in its model.keras, for using the model on new rows.

        encoder = fedbeam.saved_encoder("runs/a/model.keras")
        predictions = model.predict(encoder.transform(table))

    Args:
        path: A run's model.keras.
        preprocess: The task's own `model.preprocess`, if it had one. It must be given again, as a
            file may not choose code to run.
    """
    with _archive(path) as archive:
        if ENCODER_ENTRY not in archive.namelist():
            raise InputError(f"{path} holds no preprocessing: it was not written by a run")
        encoder = Encoder.from_json(archive.read(ENCODER_ENTRY))
    if not encoder.preprocess:
        return encoder
    if not preprocess:
        raise InputError(
            f"{path} was trained on rows from {encoder.preprocess}: pass that as `preprocess`"
        )
    reference = preprocess if isinstance(preprocess, str) else user_code.register(preprocess)
    return dataclasses.replace(encoder, preprocess=reference)


def symbolic_outputs(model: keras.Model, encoder: Encoder) -> Any:
    """What the model gives for the encoder's inputs, as KerasTensors. Builds it if need be."""
    inputs = {
        feed.name: keras.KerasTensor((None, *feed.shape), feed.dtype.replace("object", "string"))
        for feed in encoder.inputs
    }
    try:
        return model(encoder.model_inputs(inputs))
    except Exception as error:
        given = ", ".join(f"{x.dtype} of shape {x.shape[1:]}" for x in inputs.values())
        raise InputError(
            f"model.features: the model cannot take {given}: {summarize(error)}"
        ) from error


def _advice(error: Exception) -> str:
    text = summarize(error)
    if missing := re.search(r"Could not locate \w+ '([^']*)'", text):
        return f"it needs {missing[1]!r}; name a mapping that has it in model.custom_objects"
    if "safe_mode" in str(error) or "enable_unsafe_deserialization" in str(error):
        return (
            "it holds Python code, such as a lambda, and code in a file is never run; "
            "use a layer class or a named function, and give it in model.custom_objects"
        )
    return text


@contextlib.contextmanager
def _archive(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with files.open_read(path) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a readable .keras file ({error}); "
            "write one with Keras 3's model.save('model.keras')"
        ) from error


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds its initialisers from Python's global generator, which is put back after."""
    with _seeding:
        state = random.getstate()
        random.seed(int(randomness.stream(seed, "initial weights").integers(1 << 62)))
        try:
            yield
        finally:
            random.setstate(state)


def _deserialize(file: IO[bytes], custom_objects: dict[str, Any], safe_mode: bool) -> Any:
    _register_callers_objects(file)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        return keras_api.read_model(file, custom_objects, safe_mode=safe_mode)


def _register_callers_objects(file: IO[bytes]) -> None:
    """Registers with Keras what the model in the file names and the caller had registered."""
    if not (references := user_code.keras_registry()):
        return
    with zipfile.ZipFile(file) as archive:
        config = archive.read("config.json").decode()
    file.seek(0)
    for reference in references:
        name = reference.removeprefix(user_code.KERAS_REGISTRY)
        if json.dumps(name) not in config:
            continue
        value = user_code.load(reference, "model.keras")
        package, separator, short_name = name.partition(">")
        if separator:
            keras.saving.register_keras_serializable(package, short_name)(value)
        else:
            keras.saving.get_custom_objects()[name] = value


def _restore(snapshot: ModelSnapshot, custom_objects: dict[str, Any]) -> keras.Model:
    """A new copy of a model object. The archive is the user's own, so a lambda in it may run."""
    try:
        archive = io.BytesIO(snapshot.archive)
        model = _deserialize(archive, snapshot.custom_objects | custom_objects, safe_mode=False)
    except Exception as error:
        raise model_snapshot.cannot_copy(error) from error
    snapshot.complete(model)
    return model
