"""Fitting label columns to one of the model's outputs, in the form that its loss takes."""

import dataclasses
import math
from collections.abc import Sequence

from fedbeam.core.errors import InputError
from fedbeam.core.models.features import inputs
from fedbeam.core.models.features.drafts import Draft
from fedbeam.core.models.features.encoder import Feed
from fedbeam.core.models.features.fields import Field
from fedbeam.core.models.features.summaries import Summaries, Summary
from fedbeam.core.models.losses import LabelForm
from fedbeam.core.models.signature import Slot
from fedbeam.core.stores import column_values

KEY = "model.label"


def label_feed(slot: Slot, form: LabelForm, drafts: Sequence[Draft], fitted: Summaries) -> Feed:
    shape = slot.shape or ()
    if len(drafts) > 1 and (padded := [draft.column for draft in drafts if draft.padded]):
        raise InputError(f"{KEY}: column {padded[0]!r} is padded, so it needs an output to itself")
    drafts = [_numbers_if_spelled(draft, form) for draft in drafts]
    first, summary = drafts[0], fitted.get(drafts[0].column, Summary())
    last = shape[-1] or 0 if shape else 1
    if len(drafts) == 1 and first.method != "number":
        if form.kind == "regression" and first.is_plain_text:
            raise InputError(
                f"{KEY}: column {first.column!r} holds text, but the loss is for numbers; "
                "use a cross-entropy to predict classes"
            )
        if last > 1 and (first.method == "one_hot" or form.kind == "binary"):
            first = dataclasses.replace(first, method="one_hot")
            field = dataclasses.replace(_classes(first, summary, last), width=last)
            if form.kind != "sparse":
                return Feed("y/" + slot.name, (last,), "float32", [field], classes=last)
            first = dataclasses.replace(first, method="index")
    elif text := [draft.column for draft in drafts if draft.method != "number"]:
        raise InputError(
            f"{KEY}: column {text[0]!r} holds classes, so it needs an output to itself"
        )
    as_given = inputs.total_width(drafts) == math.prod(filter(None, shape))
    by_class = last > 1 and (first.method != "number" or not as_given)
    if form.kind == "sparse" or (by_class and form.kind in ("categorical", "custom")):
        return _class_feed(slot, form, drafts, fitted)
    inputs.settle(slot, drafts)
    fields = [_field(draft, fitted, max(last, 2)) for draft in drafts]
    if form.kind in ("binary", "categorical"):
        fields = [dataclasses.replace(field, bounds=[0, 1]) for field in fields]
    if form.kind == "binary" and last > 1 and len(drafts) == 1 and not first.is_list:
        raise InputError(
            f"{KEY}: a binary loss on {last} outputs needs {last} labels a row; "
            "for one class among them, use sparse_categorical_crossentropy"
        )
    shape = inputs.shape_for(slot, drafts, [field.width for field in fields], KEY)
    mask_shape = (shape[:-1] or shape) if first.padded else ()
    classes = 2 if form.kind == "binary" and math.prod(shape) == 1 else 0
    feed = Feed("y/" + slot.name, shape, "float32", fields, classes, mask_shape=mask_shape)
    return dataclasses.replace(feed, threshold=0.0) if classes and form.logits else feed


def next_token_feed(slot: Slot, form: LabelForm, tokens: Field) -> Feed:
    """The input's own tokens, one step on."""
    shape = slot.shape or ()
    if len(shape) != 2 or shape[0] not in (None, tokens.width):
        raise InputError(
            f"model.next_token needs an output of shape ({tokens.width}, vocabulary size), not "
            f"{shape}; a recurrent layer needs return_sequences=True"
        )
    if form.kind not in ("sparse", "categorical", "custom"):
        raise InputError("model.next_token needs a loss such as sparse_categorical_crossentropy")
    return _packed(slot, form, [dataclasses.replace(tokens, skip=1)], (tokens.width,))


def _numbers_if_spelled(draft: Draft, form: LabelForm) -> Draft:
    """Text that spells numbers is numbers, unless they look like the names of classes."""
    if not draft.is_plain_text or draft.vocabulary:
        return draft
    numbers = draft.sampled_numbers()
    if numbers is None or (form.kind != "regression" and numbers.min(initial=1) > 0):
        return draft
    return dataclasses.replace(draft, method="number")


def _class_feed(slot: Slot, form: LabelForm, drafts: Sequence[Draft], fitted: Summaries) -> Feed:
    *places, classes = slot.shape or (1,)
    if not classes or classes < 2:
        raise InputError(
            f"{KEY}: the loss picks among classes, but the model's output {slot.name!r} has "
            f"shape {slot.shape}; for a single probability, use binary_crossentropy"
        )
    per_class = Slot(slot.name, tuple(places))
    if not places and inputs.total_width(drafts) == classes:
        raise InputError(
            f"{KEY} has {classes} values a row, but a sparse loss takes the class's number; "
            "for one-hot labels, use categorical_crossentropy"
        )
    inputs.settle(per_class, drafts)
    fields = [_field(draft, fitted, classes) for draft in drafts]
    if scaled := [field.column for field in fields if field.divisor]:
        raise InputError(f"model.encode scales {scaled[0]!r}, which is a class")
    shape = inputs.shape_for(per_class, drafts, [field.width for field in fields], KEY)
    return _packed(slot, form, fields, shape)


def _packed(slot: Slot, form: LabelForm, fields: Sequence[Field], shape: tuple[int, ...]) -> Feed:
    classes = (slot.shape or ())[-1] or 0
    limits = [0, min([classes - 1, *(field.bounds[1] for field in fields if field.bounds)])]
    fields = [
        dataclasses.replace(field, bounds=limits, whole=True, ignored=form.ignored)
        for field in fields
    ]
    feed = Feed("y/" + slot.name, shape, "int32", fields, classes)
    if fields[0].padded:
        feed = dataclasses.replace(feed, mask_shape=shape)
    if form.kind == "categorical":
        return dataclasses.replace(feed, shape=(*shape, classes), dtype="float32", one_hot=True)
    return feed


def _field(draft: Draft, fitted: Summaries, classes: int) -> Field:
    summary = fitted.get(draft.column, Summary())
    return draft.field(summary) if draft.method == "number" else _classes(draft, summary, classes)


def _classes(draft: Draft, summary: Summary, classes: int) -> Field:
    if draft.method in column_values.TOKENS or draft.rule.hashed or draft.rule.size:
        raise InputError(f"{draft.key}: a label's classes cannot be tokenised, hashed or cut")
    names = draft.vocabulary or inputs.in_order(summary.commonest())
    if not 0 < len(names) <= classes:
        listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
        raise InputError(
            f"{KEY}: column {draft.column!r} has {len(names)} classes ({listed}), "
            f"but the model tells {classes} apart"
        )
    return dataclasses.replace(draft.field(summary), vocabulary=names, first_id=0, strict=True)
