"""A column's encoding before it is fitted: what the task, the column's type and a sample settle."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import encode_rules
from fedbeam.core.models.features.fields import Field
from fedbeam.core.models.features.selection import as_text, plain
from fedbeam.core.models.features.summaries import Summary, Want
from fedbeam.core.stores import column_values
from fedbeam.core.task.checks.model_keys import given_scale
from fedbeam.protos.task_model_pb2 import Encoding

MAX_FITTED_LENGTH = 10_000


@dataclasses.dataclass
class Draft:
    column: str
    sample: pa.ChunkedArray
    key: str
    """The place in the task to blame."""
    rule: Encoding
    method: str
    """As in Field."""
    shape: tuple[int, ...] | None
    """The usual shape of a row. None for lists, until there is a sample."""
    padded: bool = False
    steps: int = 0
    """The length to pad to; 0 until it is fitted."""
    step_size: int = 1
    first_value: int = 0
    """Where this column starts in its entry's lists of means, and the like."""

    @classmethod
    def of(cls, column: str, sample: pa.Table, entry: tuple[str, Encoding] | None) -> "Draft":
        key, rule = entry or ("model.encode", Encoding())
        data = sample[column]
        readable = column_values.is_numeric(data.type) or column_values.is_text(data.type)
        dates = pa.types.is_temporal(column_values.leaf_type(data.type))
        method = "number" if rule.method in encode_rules.NUMERIC else rule.method
        if not readable and not (dates and method in column_values.CATEGORIES):
            raise InputError(
                f"column {column!r} is of type {data.type}, which a model cannot take; "
                "leave it out, as with model.exclude, or make numbers of it in model.preprocess"
            )
        if rule.method == "image" and (
            arrays.is_list(data.type) or not column_values.is_text(data.type)
        ):
            raise InputError(
                f"{key}: `image` decodes bytes, and column {column!r} is of type {data.type}; "
                "numbers need no `method`"
            )
        padded = bool(rule.length) or method in column_values.TOKENS
        return cls(
            column, data, key, rule, method, column_values.usual_shape(data), padded, rule.length
        )

    @property
    def is_list(self) -> bool:
        return arrays.is_list(self.sample.type)

    @property
    def is_plain_text(self) -> bool:
        """Text for which the task names no method."""
        named = self.rule.HasField("method") or self.rule.HasField("divide_by")
        return column_values.is_text(self.sample.type) and not named

    def sampled_numbers(self) -> np.ndarray | None:
        """The sample as numbers, unless most of it is text that is no number."""
        try:
            numbers = column_values.numbers(column_values.flatten(self.sample).values)
        except pa.ArrowInvalid:  # Not even text.
            return None
        finite = numbers[np.isfinite(numbers)]
        return finite if len(finite) >= np.isinf(numbers).sum() else None

    @functools.cached_property
    def vocabulary(self) -> Sequence[str]:
        """The task's, if it gives one."""
        return encode_rules.given_vocabulary(self.key, self.rule)

    @property
    def width(self) -> int | None:
        """None while it hangs on a sample or on fitting."""
        if self.method == "one_hot":
            return self.rule.size or len(self.vocabulary) or None
        if self.padded:
            return self.steps * self.step_size or None
        return None if self.shape is None else math.prod(self.shape)

    @property
    def places(self) -> int:
        """How many values of a row are scaled each in its own way."""
        return self.step_size if self.padded else self.width or 0

    @property
    def _fill_text(self) -> str | None:
        fill = plain(self.rule.fill)
        return None if fill is None or self.method == "number" else as_text(fill)

    def unfitted(self) -> dict[str, str]:
        """What must be learnt from the data, and the keys that would give it instead."""
        rule, needs = self.rule, {}
        if rule.method == "standardize" and not rule.mean:
            needs["scale"] = "`mean` and `stddev`"
        if rule.method == "min_max" and not rule.min:
            needs["scale"] = "`min` and `max`"
        if self.method == "number" and plain(rule.fill) == "mean" and not rule.mean:
            needs["mean"] = "a number as `fill`"
        if self.method not in ("number", "text") and not (self.vocabulary or rule.hashed):
            needs["vocabulary"] = "`vocabulary`, `vocabulary_file` or `hashed`"
        if self.padded and not self.steps:
            needs["length"] = "`length`"
        return needs

    def want(self) -> Want | None:
        if not (needs := self.unfitted()):
            return None
        places = self.places if needs.keys() & {"scale", "mean"} else 0
        return Want(self.method, places, self.padded, "vocabulary" in needs, self._fill_text)

    def field(self, summary: Summary, spare_steps: int = 0) -> Field:
        """Fitted, but for its ids, which hang on the room that the model has."""
        width = self.width
        if self.padded and not width:
            steps = max(math.ceil(summary.longest / self.step_size) - spare_steps, 1)
            if steps > MAX_FITTED_LENGTH:
                raise InputError(
                    f"column {self.column!r} has a row of {steps} steps, too many to pad every "
                    f"row to; give `length` in {self.key}"
                )
            width = steps * self.step_size
        field = Field(self.column, self.method, width or 0, self.padded, fill_text=self._fill_text)
        if self.rule.method == "image":
            field = dataclasses.replace(field, image=list(self.shape or ()))
        if self.method == "number":
            return self._scaled(field, summary)
        reserved = 0 if self.method in ("one_hot", "text") else self.padded + (not self.rule.hashed)
        return dataclasses.replace(field, first_id=reserved)

    def _scaled(self, field: Field, summary: Summary) -> Field:
        offset, divisor = given_scale(self.rule)
        if len(offset) > 1:
            own = slice(self.first_value, self.first_value + self.places)
            offset, divisor = offset[own], divisor[own]
        mean = offset
        if self.unfitted().keys() & {"scale", "mean"}:
            moments = summary.moments
            if moments is None or not moments.count.all():
                raise InputError(f"{self.key}: column {self.column!r} has no numbers to fit")
            mean = moments.mean
            if "scale" in self.unfitted():
                spread = moments.greatest - moments.least
                standard = self.rule.method == "standardize"
                offset = mean if standard else moments.least
                divisor = np.where(spread > 0, moments.stddev if standard else spread, 1.0)
        fill = plain(self.rule.fill)
        if isinstance(fill, str) and fill != "mean":
            raise InputError(f"{self.key}.fill must be a number or `mean`, not {fill!r}")
        return dataclasses.replace(
            field,
            fill_numbers=[] if fill is None else mean.tolist() if fill == "mean" else [float(fill)],
            offset=offset.tolist(),
            divisor=[self.rule.divide_by] if self.rule.divide_by else divisor.tolist(),
        )


def share_out_scales(drafts: Sequence[Draft]) -> None:
    """Gives each column its part of an entry's list of means, in the order that it names them."""
    by_entry: dict[str, list[Draft]] = {}
    for draft in drafts:
        by_entry.setdefault(draft.key, []).append(draft)
    for key, group in by_entry.items():
        places = [draft.places for draft in group]
        given = len(given_scale(group[0].rule)[0])
        if all(places) and given not in (0, 1, sum(places)):
            raise InputError(
                f"{key} gives {given} numbers for columns of {sum(places)} values; "
                "give one, or one for each value"
            )
        for draft, first in zip(group, np.cumsum([0, *places]), strict=False):
            draft.first_value = int(first)
