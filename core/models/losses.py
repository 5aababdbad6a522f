"""The loss of each of a model's outputs, and the form of label that it takes."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.selection import to_python
from fedbeam.protos.task_model_pb2 import Model

Loss: TypeAlias = keras.Loss | Callable[..., Any]

_ALIASES = {"mse": "meansquarederror", "mae": "meanabsoluteerror"}


class LabelKind(enum.Enum):
    """What a loss takes as its label."""

    SPARSE = "sparse"
    """A class's number."""
    CATEGORICAL = "categorical"
    """A one-hot vector, or probabilities."""
    BINARY = "binary"
    REGRESSION = "regression"
    CUSTOM = "custom"
    """The loss is the user's, and its name does not say."""


@dataclasses.dataclass(frozen=True)
class LabelForm:
    kind: LabelKind
    ignored: int | None = None
    """The loss's `ignore_class`."""
    logits: bool = False
    """The loss's `from_logits`."""


def label_forms(config: Model, model: keras.Model, outputs: Sequence[str]) -> list[LabelForm]:
    return [_label_form(loss) for loss in output_losses(config, model, outputs)]


def output_losses(config: Model, model: keras.Model, outputs: Sequence[str]) -> list[Loss]:
    """A loss object or function for each output, from the task or else from `compile`."""
    in_task = to_python(config.loss)
    given = in_task or getattr(model, "loss", None)
    if not given:
        raise InputError("model.loss is needed, as the model was not compiled with a loss")
    # A mapping is either one loss, with `name` and arguments, or a loss for each output.
    if isinstance(given, dict) and (set(given) <= set(outputs) or "name" not in given):
        if set(given) != set(outputs):
            raise InputError(f"model.loss must name a loss for each of {', '.join(outputs)}")
        given = [given[name] for name in outputs]
    losses = list(given) if isinstance(given, list | tuple) else [given] * len(outputs)
    if len(losses) != len(outputs):
        raise InputError(f"model.loss has {len(losses)} losses for {len(outputs)} outputs")
    logits = _outputs_of_logits(model) if in_task else set()
    return [_make_loss(loss, index in logits) for index, loss in enumerate(losses)]


def _outputs_of_logits(model: keras.Model) -> set[int]:
    """The positions of the outputs that come from a Dense layer with no activation.

    A subclass does not say where its outputs come from, so it has none.
    """
    if isinstance(model, keras.Sequential):
        last_layers = model.layers[-1:]
    else:
        last_layers = [keras_api.producer(y) for y in getattr(model, "outputs", None) or ()]
    return {
        index
        for index, layer in enumerate(last_layers)
        if isinstance(layer, keras.layers.Dense) and layer.activation is keras.activations.linear
    }


def _make_loss(given: Loss | str | dict[str, Any], logits: bool) -> Loss:
    """With `logits`, a cross-entropy gets `from_logits=True` unless its arguments say otherwise."""
    if callable(given):
        return given
    arguments: dict[str, Any] = dict(given) if isinstance(given, dict) else {"name": given}
    name = str(arguments.pop("name", ""))
    loss_class = _loss_class(name)
    try:
        if loss_class is None:
            return keras.losses.get(name)
        for argument in ("ignore_class", "axis"):  # The task's numbers are all floats.
            if argument in arguments:
                arguments[argument] = int(arguments[argument])
        if logits and "from_logits" in inspect.signature(loss_class).parameters:
            arguments.setdefault("from_logits", True)
        return loss_class(**arguments)
    except (ValueError, TypeError) as error:
        hint = suggest(name, dir(keras.losses)) if loss_class is None else error
        raise InputError(f"model.loss: cannot use {name!r}; {hint}") from error


def _loss_class(name: str) -> type[keras.Loss] | None:
    """The class of `keras.losses` with this name, whatever its case and underscores."""
    wanted = name.lower().replace("_", "")
    wanted = _ALIASES.get(wanted, wanted)
    for class_name, value in vars(keras.losses).items():
        is_loss = isinstance(value, type) and issubclass(value, keras.Loss)
        if is_loss and value is not keras.Loss and class_name.lower() == wanted:
            return value
    return None


def _label_form(loss: Loss) -> LabelForm:
    """Goes by the name of the loss's function or class."""
    function = getattr(loss, "fn", loss)
    name = getattr(function, "__name__", type(function).__name__).lower()
    name = name.replace("categorical_generalized", "sparse")  # Despite its name, it takes numbers.
    arguments = keras_api.loss_arguments(loss)
    is_built_in = function.__module__.startswith("keras.")
    for kind in (LabelKind.SPARSE, LabelKind.CATEGORICAL, LabelKind.BINARY):
        if name.startswith(kind.value) and (is_built_in or "entropy" in name):
            ignored, logits = arguments.get("ignore_class"), arguments.get("from_logits", False)
            return LabelForm(kind, ignored, logits)
    return LabelForm(LabelKind.REGRESSION if is_built_in else LabelKind.CUSTOM)
