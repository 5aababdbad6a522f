"""All steps of sharding on one process's threads: for a small input, or a runner of one worker."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor

from fedbeam.core.stores.recipe import Recipe
from fedbeam.core.stores.sharding import pieces, planning, shuffling, surveying
from fedbeam.core.stores.sharding.surveying import PieceSurvey
from fedbeam.core.task.options.budgets import cores

SMALL_INPUT_BYTES = 256 << 20
SMALL_INPUT_FILES = 1000

_MAX_THREADS = 4
"""Each holds a piece, or a part, in memory."""


def is_small(recipe: Recipe) -> bool:
    if recipe.provider:
        return recipe.provider.shares == 1
    sizes = [file.size for some in recipe.files.values() for file in some]
    return len(sizes) <= SMALL_INPUT_FILES and sum(sizes) <= SMALL_INPUT_BYTES


def build(edition: str, recipe: Recipe, scratch: str) -> str:
    """Gives the store that `transforms.shard.Shard` gives when it fans out."""
    pool = ThreadPoolExecutor(min(cores(), _MAX_THREADS), "shard")
    try:
        surveys, receipts = _read(recipe, scratch, pool)
        plans = {key: planning.plan(some, recipe) for key, some in surveys.items()}
        parts = [
            part
            for key, plan in plans.items()
            for part in _shuffle(surveys[key], plan, edition, scratch, pool)
        ]
    finally:
        pool.shutdown(cancel_futures=True)  # A share stops too, as it hands in its next piece.
    return shuffling.finish(edition, recipe, plans, parts, receipts)


def _read(
    recipe: Recipe, scratch: str, pool: ThreadPoolExecutor
) -> tuple[dict[pieces.CollectionKey, list[PieceSurvey]], list[pieces.Receipt]]:
    """Splits the shares side by side, and surveys each piece while the next is being read."""

    def split(share: pieces.Share) -> list[Future[PieceSurvey] | pieces.Receipt]:
        return [
            pool.submit(surveying.survey, found, recipe)
            if isinstance(found, pieces.Piece)
            else found
            for found in pieces.split(share, recipe, scratch)
        ]

    shares = pieces.shares(recipe)
    surveys, receipts = collections.defaultdict(list), []
    # A provider stays on the caller's thread.
    for some in map(split, shares) if recipe.provider else pool.map(split, shares):
        for found in some:
            if isinstance(found, Future):
                surveys[found.result().piece.collection].append(found.result())
            else:
                receipts.append(found)
    return surveys, receipts


def _shuffle(
    surveys: list[PieceSurvey],
    plan: planning.Routing,
    edition: str,
    scratch: str,
    pool: ThreadPoolExecutor,
) -> list[shuffling.Gathered]:
    spills, key = collections.defaultdict(list), surveys[0].piece.collection
    for some in pool.map(lambda survey: list(shuffling.scatter(survey, plan, scratch)), surveys):
        for number, spill in some:
            spills[number].append(spill)
    return list(
        pool.map(lambda n: shuffling.gather(key, n, spills[n], plan, edition, scratch), spills)
    )
