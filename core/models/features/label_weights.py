"""Fitting `model.sample_weight` and `model.class_weight` to the labels that they weigh."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.models.features import selection
from fedbeam.core.models.features.column_specs import ColumnSpec
from fedbeam.core.models.features.feeds import Feed
from fedbeam.core.models.features.summaries import Summary
from fedbeam.core.models.signature import ModelTensor
from fedbeam.core.task.checks.model_keys import class_weights
from fedbeam.protos.task_model_pb2 import Model

_BOOLEANS = {"false": 0, "true": 1}


def with_weights(
    targets: Sequence[Feed],
    outputs: Sequence[ModelTensor],
    config: Model,
    columns: selection.ColumnGroups,
    specs: Mapping[str, ColumnSpec],
) -> list[Feed]:
    """The labels, each with its column of weights or its weights by class, if it has either."""
    names = [output.name for output in outputs]
    by_class = class_weights(config)
    if None in by_class and len(names) > 1:
        raise InputError(
            f"model.class_weight: the model has {len(names)} outputs ({', '.join(names)}); "
            "give a map from an output's name to the weights of its classes"
        )
    if len(columns.get(None, ())) > 1:
        listed = selection.assign(columns, names, "model.sample_weight")
        columns = dict(zip(names, listed, strict=True))
    for key, given in (("model.sample_weight", columns), ("model.class_weight", by_class)):
        for name in given:
            if name is not None and name not in names:
                raise InputError(f"{key}: the model has no output {name!r}; {suggest(name, names)}")
    weighted = []
    for feed, output in zip(targets, outputs, strict=True):
        own_columns = columns.get(output.name) or columns.get(None)
        own_classes = by_class.get(output.name) or by_class.get(None)
        if own_columns and own_classes:
            raise InputError(
                f"model.sample_weight and model.class_weight both weigh {output.name!r}; "
                "as in Keras, give one of them"
            )
        if own_columns and len(own_columns) > 1:
            raise InputError(f"model.sample_weight takes one column for {output.name!r}")
        if own_columns:
            feed = _with_column(feed, output, specs[own_columns[0]])
        elif own_classes:
            feed = _with_classes(feed, own_classes)
        weighted.append(feed)
    return weighted


def _with_column(feed: Feed, output: ModelTensor, spec: ColumnSpec) -> Feed:
    """A weight for the whole row, or a list with one for each step of the output."""
    if spec.rule.method != "number" or spec.to_be_fitted() or spec.rule.length:
        raise InputError(
            f"{spec.key}: column {spec.column!r} is a weight, so it takes only `divide_by` and a "
            "number as `fill`"
        )
    if spec.is_plain_text and spec.sampled_numbers() is None:
        raise InputError(f"model.sample_weight: column {spec.column!r} holds text, not numbers")
    # A loss has a value for each place of the output, but for its last axis.
    steps = tuple(feed.shape[: max(len(output.shape or ()) - 1, 0)])
    field = dataclasses.replace(spec.field(Summary()), width=1, non_negative=True)
    if not spec.is_list or (spec.width == 1 and not feed.mask_shape):
        return dataclasses.replace(feed, weight=field, weight_shape=[1] * len(steps))
    if not (feed.mask_shape and steps) and spec.width not in (None, math.prod(steps)):
        raise InputError(
            f"model.sample_weight: column {spec.column!r} has {spec.width} values a row, but the "
            f"loss of {output.name!r} has {math.prod(steps)}; give one for each, or for the row"
        )
    label = feed.fields[0]
    field = dataclasses.replace(field, width=math.prod(steps), padded=label.padded, skip=label.skip)
    return dataclasses.replace(feed, weight=field, weight_shape=steps)


def _with_classes(feed: Feed, given: Mapping[str, float]) -> Feed:
    """Classes go by the label's own texts if all the keys are such, and otherwise by number."""
    label = feed.fields[0]
    if label.divisor:
        raise InputError(f"model.class_weight: the label {label.column!r} is scaled, not a class")
    has_class_axis = feed.dtype != "int32" and bool(feed.shape)
    count = feed.classes or (feed.shape[-1] if has_class_axis and feed.shape[-1] > 1 else None)
    numbers = {name: label.first_id + place for place, name in enumerate(label.vocabulary)}
    if not given.keys() <= numbers.keys():
        unknown = sorted(given.keys() - numbers.keys())
        numbers = {name: _class_number(name, count, label.vocabulary) for name in unknown}
        numbers |= {name: _class_number(name, count, label.vocabulary) for name in given}
    pairs = sorted((numbers[name], weight) for name, weight in given.items())
    shape = feed.shape[:-1] if has_class_axis else feed.shape
    return dataclasses.replace(feed, class_weights=pairs, weight_shape=shape)


def _class_number(name: str, count: int | None, vocabulary: Sequence[str]) -> int:
    number = int(name) if re.fullmatch(r"-?\d+", name) else _BOOLEANS.get(name)
    if number is not None and (count is None or 0 <= number < count):
        return number
    if name in vocabulary:
        raise InputError("model.class_weight must name all classes by text, or all by number")
    hint = f"its classes are 0 to {count - 1}" if count else "a class is a whole number"
    raise InputError(
        f"model.class_weight: the label has no class {name!r}; "
        f"{suggest(name, vocabulary) if vocabulary else hint}"
    )
