"""Which examples each client reads at each step, worked out for a whole block at once."""

import dataclasses

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.arrays import offsets_of, ranges


@dataclasses.dataclass(frozen=True)
class Batches:
    """Client after client, step after step. All three arrays are int64."""

    rows: np.ndarray
    """Positions in the example arrays, in the order of reading."""
    sizes: np.ndarray
    """For each step, how many of `rows` it takes."""
    steps: np.ndarray
    """For each client, how many of `sizes` it takes; may be 0."""

    def take(self, clients: np.ndarray) -> "Batches":
        """The batches of some of the clients, by their positions here."""
        steps = ranges(offsets_of(self.steps)[clients], self.steps[clients])
        rows = ranges(offsets_of(self.sizes)[steps], self.sizes[steps])
        return Batches(self.rows[rows], self.sizes[steps], self.steps[clients])

    def then(self, other: "Batches") -> "Batches":
        """Each client reads its batches here, and then its batches in `other`."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        count = len(self.steps)
        both = Batches(*map(np.concatenate, pairs)).take(
            np.arange(2 * count).reshape(2, -1).T.ravel()
        )
        return Batches(both.rows, both.sizes, self.steps + other.steps)

    @property
    def examples(self) -> np.ndarray:
        """How many examples each client reads."""
        return np.diff(offsets_of(self.sizes)[offsets_of(self.steps)])


@dataclasses.dataclass(frozen=True)
class Batching:
    """`shuffle().batch(batch_size).repeat(epochs).take(max_steps)`, in tf.data's words."""

    batch_size: int
    epochs: int | np.ndarray = 1
    """One number, or one for each client."""
    max_steps: int | None = None

    def steps(self, counts: np.ndarray) -> np.ndarray:
        """The steps of clients that hold `counts` examples."""
        steps = -(-counts // self.batch_size) * self.epochs
        return steps if self.max_steps is None else np.minimum(steps, self.max_steps)

    def examples(self, counts: np.ndarray) -> np.ndarray:
        """The examples that they read: two epochs count twice, and unread ones not at all."""
        epochs, steps = np.divmod(self.steps(counts), np.maximum(-(-counts // self.batch_size), 1))
        return epochs * counts + steps * self.batch_size

    def batches(
        self, starts: np.ndarray, counts: np.ndarray, shuffle: np.ndarray | None = None
    ) -> Batches:
        """`shuffle` is a uint64 for each client, which decides its order in every epoch."""
        counts = counts.astype(np.int64)
        steps = self.steps(counts)
        per_epoch = np.maximum(-(-counts // self.batch_size), 1)
        read = ranges(0 * steps, steps) % np.repeat(per_epoch, steps) * self.batch_size
        sizes = np.minimum(np.repeat(counts, steps) - read, self.batch_size)

        epochs = -(-steps // per_epoch)
        lengths = np.repeat(counts, epochs)
        rows = ranges(np.repeat(starts, epochs), lengths)
        if shuffle is not None:
            places = ranges(0 * counts, epochs * counts).astype(np.uint64)
            keys = randomness.mix(np.repeat(shuffle, epochs * counts) + places)
            passes = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
            # One sort orders every pass: its number is the key's high half.
            order = np.argsort(passes << np.uint64(32) | keys >> np.uint64(32), kind="stable")
            rows = rows[order]
        if self.max_steps is not None:
            rows = rows[ranges(offsets_of(epochs * counts)[:-1], self.examples(counts))]
        return Batches(rows, sizes, steps)
