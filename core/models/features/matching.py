"""Matching a task's columns to its model: all the checks, and at last the Encoder."""

import dataclasses

import numpy as np
import pyarrow as pa

from fedbeam.core.errors import InputError
from fedbeam.core.models import signature
from fedbeam.core.models.features import inputs, labels, selection
from fedbeam.core.models.features.drafts import Draft, share_out_scales
from fedbeam.core.models.features.encoder import Encoder, Feed, Structure
from fedbeam.core.models.features.summaries import Summaries, Summary, Want
from fedbeam.core.models.loading import load_model
from fedbeam.core.models.losses import label_forms
from fedbeam.core.models.signature import Slot
from fedbeam.protos.task_pb2 import Task


class Matching:
    """Checks what can be checked of a sample, which may have no rows.

    `wants` is then what must be learnt from the data, and `encoder` takes what was learnt.
    """

    def __init__(self, task: Task, sample: pa.Table, schema: pa.Schema) -> None:
        self._config = task.model
        self._chosen = chosen = selection.select(task, schema)
        features, targets = map(selection.columns_of, (chosen.features, chosen.labels))
        self._features = {c: Draft.of(c, sample, chosen.rules.get(c)) for c in features}
        self._labels = {c: Draft.of(c, sample, chosen.rules.get(c)) for c in targets}
        self._next_token = targets[0] if task.model.next_token else None
        if self._next_token:
            self._labels = {}
            _check_tokens(self._features[self._next_token])
        for draft in self._labels.values():
            draft.method = "index" if draft.is_plain_text else draft.method
        everything = self._labels | self._features
        self.needs_sample = any(d.shape is None or d.is_plain_text for d in everything.values())

        self._model = load_model(task.model)
        if names := signature.declared_outputs(self._model):
            label_forms(task.model, self._model, names)
            if self._labels:
                selection.assign(chosen.labels, names, labels.KEY)
        slots, self._structure = signature.input_slots(self._model) or _open_slots(chosen.features)
        groups = selection.assign(chosen.features, [slot.name for slot in slots], "model.features")
        self._inputs = [
            (slot, [self._features[column] for column in columns])
            for slot, columns in zip(slots, groups, strict=True)
        ]
        for slot, drafts in self._inputs:
            for draft in drafts:
                self._decide_on_text(slot, draft)
            inputs.settle(slot, drafts)
            if all(draft.width for draft in drafts):
                inputs.shape_for(slot, drafts, [draft.width or 0 for draft in drafts])
        share_out_scales([everything[column] for column in chosen.rules])
        for column, draft in self._labels.items():  # A label may be a feature too.
            draft.first_value = everything[column].first_value
        self.wants: dict[str, Want] = {c: w for c, d in everything.items() if (w := d.want())}
        if task.HasField("privacy"):
            for column in self.wants:
                _refuse_to_fit(everything[column])

    def _decide_on_text(self, slot: Slot, draft: Draft) -> None:
        takes_strings = slot.dtype == "string"
        if slot.dtype is None and draft.is_plain_text:
            takes_strings = signature.reads_strings(self._model)
        if takes_strings and not draft.rule.HasField("method") and not draft.rule.divide_by:
            draft.method = "text"
        elif draft.is_plain_text and draft.sampled_numbers() is None:
            raise InputError(
                f"model.features: column {draft.column!r} holds text, and the model takes numbers; "
                f"say how to encode it, as in `encode: [{{columns: {draft.column}, method: "
                "one_hot}]` (or index, words, characters, image), or leave it out"
            )

    def encoder(self, fitted: Summaries) -> Encoder:
        """The finished preprocessing, checked against the model's inputs, outputs and losses."""
        feeds = [self._input(slot, drafts, fitted) for slot, drafts in self._inputs]
        encoder = Encoder(feeds, self._structure)
        outputs, structure = signature.output_slots(self._model, encoder)
        forms = label_forms(self._config, self._model, [slot.name for slot in outputs])
        rows = signature.embedding_rows(self._model, encoder)
        feeds = [self._with_ids(feed, rows[feed.name], outputs[0], fitted) for feed in feeds]
        if self._next_token:
            if len(outputs) > 1:
                raise InputError("model.next_token needs a model with one output")
            tokens = next(f for feed in feeds for f in feed.fields if f.column == self._next_token)
            targets = [labels.next_token_feed(outputs[0], forms[0], tokens)]
        else:
            groups = selection.assign(self._chosen.labels, [s.name for s in outputs], labels.KEY)
            padded = any(field.padded for feed in feeds for field in feed.fields)
            for slot, group in zip(outputs, groups, strict=True):
                for draft in map(self._labels.__getitem__, group):  # A label for each step.
                    draft.padded |= padded and draft.is_list and len(slot.shape or ()) > 1
            targets = [
                labels.label_feed(slot, form, [self._labels[column] for column in group], fitted)
                for slot, form, group in zip(outputs, forms, groups, strict=True)
            ]
        return Encoder(feeds, self._structure, targets, structure)

    def _input(self, slot: Slot, drafts: list[Draft], fitted: Summaries) -> Feed:
        fields = []
        for draft in drafts:
            if draft.shape is None and not (draft.padded or draft.method == "one_hot"):
                raise InputError(f"model.features: column {draft.column!r} has no values")
            summary = fitted.get(draft.column, Summary())
            field = draft.field(summary, spare_steps=draft.column == self._next_token)
            fields.append(inputs.with_categories(draft, field, summary))
        return inputs.input_feed(slot, drafts, fields)

    def _with_ids(self, feed: Feed, rows: np.ndarray, output: Slot, fitted: Summaries) -> Feed:
        fields, start = list(feed.fields), 0
        for i, field in enumerate(fields):
            limits = rows[start : start + field.width].tolist()
            start += field.width
            if field.method == "number" and not all(limits):
                limits = []  # Only a part of the column is ids.
            elif field.method == "number":
                limits = [max(limits)]
            if field.column == self._next_token and output.shape:
                limits.append(output.shape[-1])
            if field.method != "one_hot":
                draft, summary = self._features[field.column], fitted.get(field.column, Summary())
                room = min(filter(None, limits), default=0)
                fields[i] = inputs.with_ids(draft, field, summary, room)
        return dataclasses.replace(feed, fields=fields)


def _open_slots(features: selection.Choice) -> tuple[list[Slot], Structure]:
    """An unbuilt model takes what the task gives: one array, or a dict of them."""
    if None in features:
        return [Slot("input")], "x/input"
    return [Slot(str(name)) for name in features], {name: f"x/{name}" for name in features}


def _check_tokens(draft: Draft) -> None:
    as_ids = draft.is_list and draft.rule.method in ("number", "index") and not draft.rule.divide_by
    if not (as_ids or draft.rule.method in ("words", "characters")):
        raise InputError(
            f"model.next_token: column {draft.column!r} must be a list of tokens, or text with "
            "`method: words` or `method: characters` in model.encode"
        )
    draft.padded = True


def _refuse_to_fit(draft: Draft) -> None:
    what, keys = next(iter(draft.unfitted().items()))
    if draft.is_plain_text:
        keys = "`method: index` and `vocabulary` (or `method: number`)"
    raise InputError(
        f"privacy: the {what} of column {draft.column!r} would be fitted on the clients' data, "
        f"and reach the model outside epsilon; give {keys} in {draft.key}, from public knowledge"
    )
