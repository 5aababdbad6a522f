"""A task's `model.metrics` as Python values, with the objects that it was given."""

from collections.abc import Sequence
from typing import Any

import keras

from fedbeam.core import user_code
from fedbeam.core.errors import InputError
from fedbeam.core.models.features.selection import to_python
from fedbeam.core.processes import copying
from fedbeam.core.task import held_objects
from fedbeam.core.task.code_digest import unnumbered
from fedbeam.protos.task_model_pb2 import Model

_KEY = "model.metrics"


def task_metrics(config: Model, outputs: Sequence[str]) -> list[Any]:
    """Each entry is a name, or a mapping with `name`, and maybe `output`, `column` and arguments.

    For an object or a function, `name` is a keras.Metric: a blank copy for that entry's one output,
    named as its column. Use it as it is, since a subclass's config may lack its settings.
    """
    given = held_objects.with_objects([to_python(value) for value in config.metrics], _KEY)
    if any(isinstance(entry, list) for entry in given):  # As in `compile`, a list for each output.
        if len(given) != len(outputs):
            raise InputError(f"{_KEY} has {len(given)} lists for {len(outputs)} outputs")
        given = [dict(zip(outputs, given, strict=True))]
    entries = []
    for entry in given:
        if isinstance(entry, dict) and "name" not in entry and entry.keys() <= set(outputs):
            for output, listed in entry.items():
                for each in listed if isinstance(listed, list) else filter(None, [listed]):
                    entries += _with_copies(_as_mapping(each) | {"output": output}, outputs)
        else:
            entries += _with_copies(entry, outputs)
    return entries


def copy_metric(metric: keras.Metric) -> keras.Metric:
    """A blank copy with all the metric's attributes, whether or not its config has them."""
    copy = copying.loads(user_code.dumps(metric, _KEY))
    copy.reset_state()
    return copy


def _as_mapping(entry: Any) -> dict[str, Any]:
    return entry if isinstance(entry, dict) else {"name": entry}


def _with_copies(entry: Any, outputs: Sequence[str]) -> list[Any]:
    """An entry with an object becomes one for each output that it applies to."""
    mapping = _as_mapping(entry)
    given = mapping.get("name")
    if not callable(given):
        return [entry]
    if isinstance(given, type):
        raise InputError(f"{_KEY} has the class {given.__name__}; give an object of it")
    if extra := sorted(mapping.keys() - {"name", "output", "column", "weighted"}):
        raise InputError(
            f"{_KEY}: an object takes only `output`, `column` and `weighted`, not `{extra[0]}`"
        )
    entries = []
    for output in [mapping["output"]] if "output" in mapping else outputs:
        metric = copy_metric(given) if isinstance(given, keras.Metric) else None
        metric = metric or keras.metrics.MeanMetricWrapper(given, name="metric")
        metric.name = mapping.get("column") or _column(given)
        entries.append({"name": metric, "output": output, "weighted": mapping.get("weighted")})
    return entries


def _column(given: Any) -> str:
    """Keras numbers default names by how many the process has made, so that number is dropped."""
    name = getattr(given, "name", None) or getattr(given, "__name__", type(given).__name__)
    is_default = unnumbered(name).replace("_", "") == type(given).__name__.lower()
    return (unnumbered(name) if is_default else name).strip("<>")
