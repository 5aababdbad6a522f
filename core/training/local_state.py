"""What a Keras client is given for itself, and what it carries from step to step."""

from typing import Any, NamedTuple, NotRequired, TypedDict

import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.programs.program import ClientInputs, Values


class PerClient(NamedTuple):
    """The inputs that differ between clients. None is one that the task has no use for.

    Outside the graph, each is an array with a row for every client of a block. Inside, it is a
    tensor with one client's row.
    """

    seed: Any
    """int32[2]: for this client's random numbers in this round."""
    examples: Any = None
    """float32: how many examples it holds."""
    attacker: Any = None
    """bool."""
    correction: Any = None
    """SCAFFOLD's, as a flat vector: the server's control variate minus the client's."""
    tuning_steps: Any = None
    """int32: in an evaluation, how many of its first steps fine-tune the model."""

    @classmethod
    def of(cls, inputs: ClientInputs) -> "PerClient":
        return cls(**inputs.per_client)

    def arrays(self) -> Tensors:
        """As `BlockInputs.per_client` takes them."""
        return {name: rows for name, rows in self._asdict().items() if rows is not None}


class LocalState(TypedDict):
    """The variables of the loop over a client's steps. Weights go by `weights.key`."""

    steps: tf.Tensor
    """How many it has taken."""
    rows: Values
    """For each sparse embedding table, the rows that the client looks up."""
    weights: Values
    """Those that a client changes, in the download's form. A sparse table has only its `rows`."""
    slots: dict[str, list[tf.Tensor]]
    """The optimizer's variables for each trained weight."""
    tally: tf.Tensor
    """The sums behind the loss and the metrics so far."""
    scores: NotRequired[tf.Tensor]
    """After the model's own steps: its loss and its metrics, as it reports them."""
    gradients: NotRequired[Values]
    """Under FedSGD and SCAFFOLD: the weighted sum of the steps' gradients."""
    gradient_weight: NotRequired[tf.Tensor]
    """The sum of the weights in that sum."""
    correction: NotRequired[Values]
    """Under SCAFFOLD: what is added to every gradient."""
