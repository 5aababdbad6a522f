"""The classes that a partition by label shares out: each value, or ranges of a continuous one."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.errors import InputError

_FEW_LABELS = 20
"""Up to this many values are classes, whatever they are. Ratings in half stars are."""
_MIN_EXAMPLES_PER_CLASS = 3


def classes(values: pa.Array, counts: np.ndarray, options: Any, key: str) -> np.ndarray:
    """Returns the class of each label, numbered from 0.

    Args:
        values: The different labels, as read. Two spellings of one number are one class.
        counts: How many examples have each.
        options: The message at `key`.
        key: `data.partition.dirichlet` or `data.partition.labels`.

    Raises:
        InputError: The label is continuous and has no `bins`, or has them and is no number.
    """
    numbers = _numbers(values)
    if options.bins:
        if numbers is None or np.isnan(numbers).any():
            raise InputError(f"{key}.bins: {options.label!r} must be a number in every example")
        distinct, places = np.unique(numbers, return_inverse=True)
        totals = np.bincount(places, counts, len(distinct))
        middles = np.cumsum(totals) - totals / 2
        bins = (middles * options.bins // counts.sum())[places]
        return np.unique(bins, return_inverse=True)[1]
    is_fractional = numbers is not None and bool((np.nan_to_num(numbers) % 1).any())
    is_sparse = counts.sum() < _MIN_EXAMPLES_PER_CLASS * len(values)
    if len(values) > _FEW_LABELS and (is_fractional or is_sparse):
        raise InputError(
            f"{key}.label: {options.label!r} has {len(values):,} different values in "
            f"{counts.sum():,} examples, so sharing each out would skew nothing. Set {key}.bins "
            "to share out ranges of a continuous label, or name a column of classes"
        )
    if pa.types.is_nested(values.type):
        return np.arange(len(values))
    return pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy().astype(np.int64)


def _numbers(values: pa.Array) -> np.ndarray | None:
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
