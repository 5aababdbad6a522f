"""The loss of each of a model's outputs, and the form of label that it takes."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import keras

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.selection import plain
from fedbeam.protos.task_model_pb2 import Model


@dataclasses.dataclass(frozen=True)
class LabelForm:
    kind: str
    """sparse (a class's number), categorical (one-hot), binary, regression, or custom."""
    ignored: int | None = None
    """The loss's `ignore_class`."""
    logits: bool = False
    """The loss's `from_logits`."""


def label_forms(config: Model, model: keras.Model, outputs: Sequence[str]) -> list[LabelForm]:
    return [_form(loss) for loss in output_losses(config, model, outputs)]


def output_losses(config: Model, model: keras.Model, outputs: Sequence[str]) -> list[Any]:
    """A loss object or function for each output, from the task or else from `compile`."""
    given = plain(config.loss) or getattr(model, "loss", None)
    if not given:
        raise InputError("model.loss is needed, as the model was not compiled with a loss")
    if isinstance(given, dict) and (set(given) <= set(outputs) or "name" not in given):
        if set(given) != set(outputs):
            raise InputError(f"model.loss must name a loss for each of {', '.join(outputs)}")
        given = [given[name] for name in outputs]
    losses = list(given) if isinstance(given, list | tuple) else [given] * len(outputs)
    if len(losses) != len(outputs):
        raise InputError(f"model.loss has {len(losses)} losses for {len(outputs)} outputs")
    logits = _gives_logits(model) if plain(config.loss) else []
    return [_loss(loss, logits[at : at + 1] == [True]) for at, loss in enumerate(losses)]


def _gives_logits(model: keras.Model) -> list[bool]:
    """For each output, whether it is a Dense layer's with no activation. A subclass has none."""
    if isinstance(model, keras.Sequential):
        last = model.layers[-1:]
    else:
        last = [keras_api.producer(output) for output in getattr(model, "outputs", None) or ()]
    return [
        isinstance(layer, keras.layers.Dense) and layer.activation is keras.activations.linear
        for layer in last
    ]


def _loss(given: Any, logits: bool) -> Any:
    """A cross-entropy of `logits` takes them as such, unless its arguments say otherwise."""
    if callable(given):
        return given
    arguments = dict(given) if isinstance(given, dict) else {"name": given}
    name = str(arguments.pop("name", ""))
    known = {
        n.lower(): n
        for n, code in vars(keras.losses).items()
        if keras.Loss in getattr(code, "__mro__", ())[1:]
    }
    aliases = {"mse": "meansquarederror", "mae": "meanabsoluteerror"}
    word = name.lower().replace("_", "")
    try:
        if (word := aliases.get(word, word)) not in known:
            return keras.losses.get(name)
        # The task's numbers are all floats, and `ignore_class` and `axis` must be integers.
        whole = {k: int(v) for k, v in arguments.items() if k in ("ignore_class", "axis")}
        kind = getattr(keras.losses, known[word])
        if logits and "from_logits" in inspect.signature(kind).parameters:
            arguments.setdefault("from_logits", True)
        return kind(**arguments | whole)
    except (ValueError, TypeError) as error:
        hint = suggest(name, dir(keras.losses)) if word not in known else error
        raise InputError(f"model.loss: cannot use {name!r}; {hint}") from error


def _form(loss: Any) -> LabelForm:
    code = getattr(loss, "fn", loss)
    name = getattr(code, "__name__", type(code).__name__).lower()
    name = name.replace("categorical_generalized", "sparse")  # Despite its name, it takes numbers.
    arguments = keras_api.loss_arguments(loss)
    own = not code.__module__.startswith("keras.")
    for kind in ("sparse", "categorical", "binary"):
        if name.startswith(kind) and (not own or "entropy" in name):
            return LabelForm(
                kind, arguments.get("ignore_class"), arguments.get("from_logits", False)
            )
    return LabelForm("custom" if own else "regression")
