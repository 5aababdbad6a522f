"""All steps of sharding in one process, which is quicker than a shuffle for a small input."""

import collections
import os
from concurrent.futures import ThreadPoolExecutor

from fedbeam.core.stores import pieces, planning, shuffling, surveying
from fedbeam.core.stores.recipe import Recipe

SMALL_INPUT_BYTES = 256 << 20
SMALL_INPUT_FILES = 1000

_MAX_THREADS = 4
"""Each holds a piece in memory."""


def is_small(recipe: Recipe) -> bool:
    if recipe.provider:
        return recipe.provider.shares == 1
    sizes = [file.size for some in recipe.files.values() for file in some]
    return len(sizes) <= SMALL_INPUT_FILES and sum(sizes) <= SMALL_INPUT_BYTES


def build(edition: str, recipe: Recipe, scratch: str) -> str:
    """Gives the store that `transforms.shard.Shard` gives when it fans out."""
    surveys, receipts = collections.defaultdict(list), []
    for found in _read(recipe, scratch):
        if isinstance(found, surveying.Survey):
            surveys[found.piece.collection].append(found)
        else:
            receipts.append(found)
    plans = {key: planning.plan(some, recipe) for key, some in surveys.items()}
    parts = []
    for key, plan in plans.items():
        runs = collections.defaultdict(list)
        for survey in surveys[key]:
            for number, run in shuffling.scatter(survey, plan, scratch):
                runs[number].append(run)
        parts += [shuffling.gather(key, *part, plan, edition, scratch) for part in runs.items()]
    return shuffling.finish(edition, recipe, plans, parts, receipts)


def _read(recipe: Recipe, scratch: str) -> list[surveying.Survey | pieces.Receipt]:
    """Splits and surveys the shares side by side, as parsing text is most of the work."""

    def read(share: pieces.Share) -> list[surveying.Survey | pieces.Receipt]:
        return [
            surveying.survey(found, recipe) if isinstance(found, pieces.Piece) else found
            for found in pieces.split(share, recipe, scratch)
        ]

    if len(shares := pieces.shares(recipe)) == 1:  # A provider stays on the caller's thread.
        return read(shares[0])
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return [found for some in pool.map(read, shares) for found in some]
