"""Fitting columns to one of the model's inputs."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.models.features import images
from fedbeam.core.models.features.drafts import Draft
from fedbeam.core.models.features.encoder import Feed
from fedbeam.core.models.features.fields import Field
from fedbeam.core.models.features.summaries import Summary
from fedbeam.core.models.signature import Slot
from fedbeam.core.stores import column_values

DEFAULT_IDS = 10_000
"""The size of a vocabulary where neither the task nor an Embedding gives one."""

_log = logging.getLogger(__name__)


def settle(slot: Slot, drafts: Sequence[Draft]) -> None:
    """Lets the shape of an input or output decide the lengths that the task leaves open."""
    if any(draft.rule.method == "image" for draft in drafts):
        drafts[0].shape = _image_shape(slot, drafts)
        return
    if slot.shape is None:
        if len(drafts) == 1 and drafts[0].padded and drafts[0].method == "number":
            drafts[0].step_size = _size((drafts[0].shape or ())[1:])
        return
    if len(drafts) == 1 and slot.shape and None not in slot.shape[1:]:
        draft = drafts[0]
        if draft.is_list and draft.method != "one_hot" and slot.shape[0] is None:
            draft.padded = True
        if draft.padded:
            draft.step_size = _size(slot.shape[1:])
            draft.steps = draft.steps or slot.shape[0] or 0
    elastic = [d for d in drafts if d.method != "one_hot" and (d.is_list or d.padded)]
    for draft in elastic if None not in slot.shape else ():
        others = [other for other in drafts if other is not draft]
        room = _size(slot.shape) - total_width(others)
        if room < 1 or not all(other.width for other in others):
            continue
        if draft.padded:
            draft.steps = draft.steps or room
        elif draft.width != room and (
            draft.shape is None or room in column_values.flatten(draft.sample).lengths
        ):
            draft.shape = (room,)


def _image_shape(slot: Slot, drafts: Sequence[Draft]) -> tuple[int, ...]:
    shape = tuple(size or 0 for size in slot.shape or ())
    shape += (1,) * (len(shape) == 2)
    if len(drafts) > 1 or len(shape) != 3 or not all(shape) or shape[2] not in images.MODES:
        raise InputError(
            "model.encode: an image needs an input to itself, of shape (height, width) or "
            f"(height, width, 1, 3 or 4 channels); {slot.name!r} has shape {slot.shape}"
        )
    return shape


def shape_for(
    slot: Slot, drafts: Sequence[Draft], widths: Sequence[int], key: str = "model.features"
) -> tuple[int, ...]:
    """The shape that the columns' values take: the model's, or else the column's own."""
    total = sum(widths)
    own = drafts[0].shape or () if len(drafts) == 1 else ()
    if drafts[0].padded and own[1:]:
        own = (total // math.prod(own[1:]), *own[1:])
    if slot.shape is None:
        return own if own and math.prod(own) == total else (total,)
    known, unknown = _size(slot.shape), slot.shape.count(None)
    if total == known or (unknown == 1 and total % known == 0):
        return tuple(size or total // known for size in slot.shape)
    if len(own) == len(slot.shape) and all(
        a in (b, None) for a, b in zip(slot.shape, own, strict=True)
    ):
        return own
    parts = [f"{draft.column!r} has {width}" for draft, width in zip(drafts, widths, strict=True)]
    listed = ", ".join(parts[:8]) + (f", and {len(parts) - 8} more" if len(parts) > 8 else "")
    ragged = any(
        d.is_list and len(set(column_values.flatten(d.sample).lengths)) > 1 for d in drafts
    )
    undecoded = any(d.is_plain_text and d.method == "number" for d in drafts)
    side = "input" if key == "model.features" else "output"
    raise InputError(
        f"{key}: the model's {side} {slot.name!r} has shape {slot.shape}, but the columns give "
        f"{total} values a row ({listed})"
        + ("; `length` in model.encode pads lists of uneven length" if ragged else "")
        + ("; text and images need a `method` in model.encode" if undecoded else "")
    )


def input_feed(slot: Slot, drafts: Sequence[Draft], fields: Sequence[Field]) -> Feed:
    """The input as the model takes it, before its ids are fitted to an Embedding."""
    shape = shape_for(slot, drafts, [field.width for field in fields])
    methods = {field.method for field in fields}
    ids = not methods & {"number", "text", "one_hot"}
    dtype = slot.dtype or ("string" if "text" in methods else "int32" if ids else "float32")
    if (dtype == "string") != (methods == {"text"}) or ("text" in methods and len(methods) > 1):
        raise InputError(
            f"model.features: the model's input {slot.name!r} takes strings as they are, "
            "so its columns can have no `method`"
        )
    dtype = {"string": "object", "bfloat16": "float32"}.get(dtype, dtype)
    if np.dtype(dtype).kind in "iu":
        if scaled := [field.column for field in fields if field.divisor]:
            raise InputError(
                f"model.encode scales {scaled[0]!r}, but the model's input {slot.name!r} is {dtype}"
            )
        bounds = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
        fields = [dataclasses.replace(field, bounds=bounds, whole=True) for field in fields]
    return Feed("x/" + slot.name, shape, dtype, fields)


def with_categories(draft: Draft, field: Field, summary: Summary) -> Field:
    """Fits a one-hot field: the commonest categories, in sorted order."""
    if field.method != "one_hot":
        return field
    if not field.width and len(found := summary.commonest()) > DEFAULT_IDS:
        raise InputError(
            f"column {draft.column!r} has {len(found)} categories, too many for one_hot; "
            f"in {draft.key}, give `size`, or use `method: index` with an Embedding"
        )
    field = with_ids(draft, field, summary, room=field.width)
    vocabulary = draft.vocabulary or in_order(field.vocabulary)
    return dataclasses.replace(field, vocabulary=vocabulary, width=field.width or len(vocabulary))


def with_ids(draft: Draft, field: Field, summary: Summary, room: int) -> Field:
    """Fits a field to a model that has `room` ids for it; 0 where the model sets no limit."""
    if field.method == "text" or (field.method == "number" and not room):
        return field
    if field.method == "number":
        return dataclasses.replace(field, bounds=[0, room - 1], whole=True)
    needed = max(draft.rule.size, len(draft.vocabulary) + field.first_id, field.first_id + 1)
    size = draft.rule.size or room
    if needed > min(size or needed, room or needed):
        reserved = f", {field.first_id} of them for padding or unknowns" * bool(field.first_id)
        raise InputError(
            f"{draft.key}: column {draft.column!r} needs {needed} ids{reserved}, "
            f"but there is room for {min(size, room or size)}"
        )
    if draft.rule.hashed:
        if not size:
            raise InputError(f"{draft.key}: `hashed` needs `size`")
        return dataclasses.replace(field, buckets=size - field.first_id)
    if draft.vocabulary:
        return dataclasses.replace(field, vocabulary=draft.vocabulary)
    if not (found := summary.commonest()):
        raise InputError(f"{draft.key}: column {draft.column!r} has no values to fit")
    kept = found[: (size or DEFAULT_IDS) - field.first_id]
    if len(kept) < len(found):
        message = "Column %r: the %d commonest of %d values get ids, and the rest are unknown."
        _log.info(message, draft.column, len(kept), len(found))
    return dataclasses.replace(field, vocabulary=kept)


def in_order(names: Sequence[str]) -> list[str]:
    """Sorted as numbers if they all are, and else by code point."""
    try:
        return sorted(sorted(names), key=float)
    except ValueError:
        return sorted(names)


def _size(shape: Sequence[int | None]) -> int:
    return math.prod(filter(None, shape))


def total_width(drafts: Sequence[Draft]) -> int:
    """Of the columns whose width is known."""
    return sum(draft.width or 0 for draft in drafts)
