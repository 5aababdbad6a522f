"""A task's seed, which has up to 128 bits and so takes two fields of the message."""

import secrets

from fedbeam.protos.task_pb2 import Sweep, Task

SEED_BITS = 128


def draw_seed() -> int:
    """A seed that nobody can find by trying them all, which would undo a private run's noise."""
    return secrets.randbits(SEED_BITS)


def whole_seed(task: Task) -> int:
    """The number that the task gives as `seed`. `task.seed` has only its low 64 bits."""
    return task.seed_high << 64 | task.seed


def set_seed(task: Task, seed: int) -> None:
    """Stores a seed as the task's reader does."""
    high, task.seed = divmod(seed, 1 << 64)
    task.ClearField("seed_high")
    if high:
        task.seed_high = high


def listed_seeds(sweep: Sweep) -> list[int]:
    """The numbers that a sweep gives as `seeds`."""
    highs = dict(enumerate(sweep.seeds_high))
    return [highs.get(index, 0) << 64 | low for index, low in enumerate(sweep.seeds)]
