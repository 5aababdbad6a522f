"""Reading, copying and writing Keras models. No code in a file is ever run."""

import collections
import contextlib
import dataclasses
import inspect
import io
import random
import re
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from fedbeam.core import files, randomness, user_code
from fedbeam.core.errors import InputError
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.protos.task_model_pb2 import Model

ENCODER_ENTRY = "fedbeam/encoder.json"
"""The preprocessing's place in the .keras archive. Keras passes over it."""

_seeding = threading.RLock()


def load_model(config: Model, encoder: Encoder | None = None, seed: int = 0) -> keras.Model:
    """A copy of the task's model. An unbuilt one is built for the encoder, from the seed."""
    custom = _custom_objects(config)
    with _seeded(seed):
        if user_code.is_object(config.keras):
            model = _copy(user_code.load(config.keras, "model.keras"), custom)
        else:
            model = _read(config.keras, custom)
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
    code = _own_code(given)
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
    """The preprocessing that a run saved in its model.keras.

    A task's own `preprocess` function must be given again, as a file may not choose code to run.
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


def summarize(error: Exception) -> str:
    """The gist of one of Keras's errors, which quote whole configurations and call stacks."""
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__  # type: ignore[assignment]
    text = re.split(r"Full object config|Arguments received|Received: ?config", str(error))[0]
    return " ".join(re.sub(r"\x1b\[\d+m", "", text).split())[:400]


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


def _deserialize(file: Any, custom_objects: dict[str, Any], safe_mode: bool) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        return keras_api.read_model(file, custom_objects, safe_mode=safe_mode)


def _copy(model: Any, custom_objects: dict[str, Any]) -> keras.Model:
    """Goes through the file format, which also shows at once that the result can be saved."""
    if not isinstance(model, keras.Model):
        raise InputError(f"model.keras must be a Keras 3 model, not a {type(model).__name__}")
    for layer in keras_api.all_layers(model):
        function: Any = layer.function if isinstance(layer, keras.layers.Lambda) else None
        if getattr(function, "__name__", "") == "<lambda>" and (
            used := inspect.getclosurevars(function).globals
        ):
            raise InputError(
                f"model.keras: the lambda in layer {layer.name!r} uses {next(iter(used))!r}, which "
                "Keras loses on saving; give the layer a function made with `def`"
            )
    advice = "a subclass whose `__init__` has arguments needs a `get_config` that gives them"
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of unbuilt models and lambdas.
            keras_api.write_model(model, buffer)
        copy = _deserialize(buffer, _own_code(model) | custom_objects, safe_mode=False)
    except Exception as error:
        cause = advice if isinstance(error, NotImplementedError) else summarize(error)
        raise InputError(f"model.keras: Keras cannot save and load this model: {cause}") from error
    if lost := _settings(model) - _settings(copy):
        raise InputError(f"model.keras: saving the model loses {next(iter(lost))}: {advice}")
    # A subclass's configuration does not say which of its parts were frozen afterwards.
    layers = zip(keras_api.all_layers(model), keras_api.all_layers(copy), strict=False)
    for original, layer in layers:
        keras_api.set_trainable_flag(layer, original.trainable)
    for original, weight in zip(model.weights, copy.weights, strict=True):
        weight.trainable = original.trainable
    return copy


def _settings(model: keras.Model) -> collections.Counter[str]:
    """The layers, each with those arguments of its class that it keeps as plain attributes."""

    def describe(layer: keras.Layer) -> str:
        names = inspect.signature(type(layer).__init__).parameters.keys() - {"name"}
        kept = {name: vars(layer).get(name) for name in sorted(names)}
        shown = {k: v.__name__ if inspect.isfunction(v) else v for k, v in kept.items()}
        listed = (f"{k}={v!r}" for k, v in shown.items() if isinstance(v, int | float | str))
        return f"{type(layer).__name__}({', '.join(listed)})"

    subclassed = (x for x in keras_api.all_layers(model) if not _is_keras(type(x)))
    return collections.Counter(describe(x) for top in subclassed for x in keras_api.all_layers(top))


def _is_keras(code: Any) -> bool:
    return code.__module__.startswith("keras.")


def _own_code(model: keras.Model) -> dict[str, Any]:
    """The classes and functions in a model that are not Keras's, by name."""
    layers = keras_api.all_layers(model)
    compiled = keras_api.compile_arguments(model)
    parts = [*layers, *keras.tree.flatten(compiled)]
    parts += [value for layer in layers for value in vars(layer).values()]
    code = [
        part if inspect.isfunction(part) else type(part)
        for part in parts
        if inspect.isfunction(part) or hasattr(type(part), "get_config")
    ]
    return {item.__name__: item for item in code if not _is_keras(item)}
