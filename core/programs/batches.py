"""Which examples each client reads at each step, worked out for a whole block at once."""

import dataclasses

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.arrays import offsets_of, ranges


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of several clients, client after client. All three arrays are int64."""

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
        joined = Batches(
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.sizes, other.sizes]),
            np.concatenate([self.steps, other.steps]),
        )
        # `joined` has each client twice, at i and at count + i. Put the two side by side.
        count = len(self.steps)
        paired = joined.take(np.arange(2 * count).reshape(2, count).T.ravel())
        return Batches(paired.rows, paired.sizes, self.steps + other.steps)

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
        """How many steps each client takes, given how many examples each holds."""
        steps = _divide_up(counts, self.batch_size) * self.epochs
        return steps if self.max_steps is None else np.minimum(steps, self.max_steps)

    def examples(self, counts: np.ndarray) -> np.ndarray:
        """How many examples each client reads. One that is read in two epochs counts twice."""
        whole_epochs, more_steps = np.divmod(self.steps(counts), self._steps_per_epoch(counts))
        return whole_epochs * counts + more_steps * self.batch_size

    def batches(
        self, starts: np.ndarray, counts: np.ndarray, shuffle: np.ndarray | None = None
    ) -> Batches:
        """The batches of clients whose examples are the `counts` rows from `starts` on.

        `shuffle` is a uint64 seed for each client, which decides its order in every epoch.
        """
        counts = counts.astype(np.int64)
        steps, per_epoch = self.steps(counts), self._steps_per_epoch(counts)
        step_in_epoch = _count_up_to(steps) % np.repeat(per_epoch, steps)
        unread = np.repeat(counts, steps) - step_in_epoch * self.batch_size
        sizes = np.minimum(unread, self.batch_size)

        epochs = _divide_up(steps, per_epoch)  # `max_steps` may cut the last one short.
        epoch_lengths = np.repeat(counts, epochs)
        rows = ranges(np.repeat(starts, epochs), epoch_lengths)
        if shuffle is not None:
            positions = _count_up_to(epochs * counts).astype(np.uint64)
            random_bits = randomness.mix(np.repeat(shuffle, epochs * counts) + positions)
            epoch = np.repeat(np.arange(len(epoch_lengths), dtype=np.uint64), epoch_lengths)
            # One sort shuffles every epoch of every client within itself: the key's high half
            # numbers the epoch, and its low half is random.
            keys = (epoch << np.uint64(32)) | (random_bits >> np.uint64(32))
            rows = rows[np.argsort(keys, kind="stable")]
        if self.max_steps is not None:
            rows = rows[ranges(offsets_of(epochs * counts)[:-1], self.examples(counts))]
        return Batches(rows, sizes, steps)

    def _steps_per_epoch(self, counts: np.ndarray) -> np.ndarray:
        """At least 1, also for a client with no examples, so that it can be divided by."""
        return np.maximum(_divide_up(counts, self.batch_size), 1)


def _divide_up(dividends: np.ndarray, divisors: np.ndarray | int) -> np.ndarray:
    """Integer division that rounds up."""
    return -(-dividends // divisors)


def _count_up_to(lengths: np.ndarray) -> np.ndarray:
    """`range(length)` for each length, joined: [2, 3] gives [0, 1, 0, 1, 2]."""
    return ranges(np.zeros_like(lengths), lengths)
