"""All steps of sharding in one process, which is quicker than a shuffle for a small input."""

import collections

from fedbeam.core.stores import pieces, planning, shuffling, surveying
from fedbeam.core.stores.recipe import Recipe

SMALL_INPUT_BYTES = 256 << 20
SMALL_INPUT_FILES = 1000


def is_small(recipe: Recipe) -> bool:
    if recipe.provider:
        return recipe.provider.shares == 1
    sizes = [file.size for some in recipe.files.values() for file in some]
    return len(sizes) <= SMALL_INPUT_FILES and sum(sizes) <= SMALL_INPUT_BYTES


def build(edition: str, recipe: Recipe, scratch: str) -> str:
    """Gives the store that `transforms.shard.Shard` gives when it fans out."""
    surveys, receipts = collections.defaultdict(list), []
    for share in pieces.shares(recipe):
        for found in pieces.split(share, recipe, scratch):
            if isinstance(found, pieces.Piece):
                surveys[found.collection].append(surveying.survey(found, recipe))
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
