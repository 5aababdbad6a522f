"""A sorted list of numbers for each group, as an Arrow column: what quantiles are taken of."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LISTS = pa.large_list(pa.float64())


def collect(numbers: np.ndarray, groups: np.ndarray, size: int) -> pa.Array:
    """Returns the list of each of `size` groups, from each number's group. NaN is left out."""
    valid = ~np.isnan(numbers)
    numbers, groups = numbers[valid], groups[valid]
    ordered = np.sort(numbers) if size == 1 else numbers[order(numbers, groups, size)]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(groups, minlength=size))])
    return pa.LargeListArray.from_arrays(offsets, ordered, LISTS)


def order(numbers: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """Sorts by group and then by number, several times faster than `np.lexsort`."""
    by_number = np.argsort(numbers)
    narrow = groups.astype(np.min_scalar_type(size))
    return by_number[np.argsort(narrow[by_number], kind="stable")]


def flatten(lists: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns all the numbers, and each list's length. A null list is an empty one."""
    return pc.list_flatten(lists).to_numpy(), pc.list_value_length(lists).fill_null(0).to_numpy()


def join_by(groups: np.ndarray, lists: pa.ChunkedArray, size: int) -> pa.Array:
    """Joins the lists of the rows that have the same group."""
    numbers, lengths = flatten(lists)
    return collect(numbers, np.repeat(groups, lengths), size)


def at_rank(lists: pa.ChunkedArray, quantile: float) -> np.ndarray:
    """Each list's number that has floor(quantile * n) before it; NaN for an empty list."""
    numbers, lengths = flatten(lists)
    ranks = np.minimum(np.round(quantile * lengths, 6).astype(np.int64), lengths - 1)
    found = np.full(len(lengths), np.nan)
    found[lengths > 0] = numbers[(np.cumsum(lengths) - lengths + ranks)[lengths > 0]]
    return found
