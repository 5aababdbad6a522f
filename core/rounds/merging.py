"""The order in which blocks are merged, which is the same wherever they ran.

Float addition depends on its order. So n blocks are always merged in groups of about sqrt(n)
neighbours, left to right, and then the groups are, left to right.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future

from fedbeam.core.contracts.computation import Block, BlockResult, Phase
from fedbeam.core.contracts.outcomes import Outcomes


def group_size(block_count: int) -> int:
    return max(16, math.isqrt(block_count))


def merge_in_order(phase: Phase, results: Iterable[BlockResult]) -> BlockResult:
    """With no results, the partial is None."""
    total, outcomes = None, []
    for result in results:
        if result.partial is not None:
            total = result.partial if total is None else phase.merge(total, result.partial)
        outcomes.append(result.outcomes)
    return BlockResult(total, Outcomes.concatenate(outcomes))


def merge_blocks(phase: Phase, results: Iterator[BlockResult], count: int) -> BlockResult:
    """Merges the results of `count` blocks as they arrive, holding two partials at most."""
    size = group_size(count)
    groups = (merge_in_order(phase, itertools.islice(results, size)) for _ in range(0, count, size))
    return merge_in_order(phase, groups)


def run_in_order(
    run: Callable[[Block], BlockResult], blocks: Sequence[Block], pool: Executor, ahead: int
) -> Iterator[BlockResult]:
    """Runs blocks on a pool, never more than `ahead` of the one that is wanted next."""
    if len(blocks) == 1:
        yield run(blocks[0])
        return
    running: collections.deque[Future[BlockResult]] = collections.deque()
    for block in blocks:
        running.append(pool.submit(run, block))
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
