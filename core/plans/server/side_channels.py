"""Tensors that travel by secure aggregation: integers that the server sees only as a sum.

A round's cohort is one shard, so that the answer does not depend on how it is cut into blocks.
"""

import numpy as np

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.plans.client.routing import upload_name
from fedbeam.protos.plan_pb2 import CheckpointOp, SideChannel


class SideChannels:
    """The side-channel tensors of one CheckpointOp."""

    def __init__(self, op: CheckpointOp) -> None:
        self._channels = {upload_name(name): c for name, c in op.side_channel_tensors.items()}
        self.specs = {
            name: Spec(
                tensors.numpy_type(channel.secure_aggregand.dtype),
                tuple(dimension.size for dimension in channel.secure_aggregand.dimension),
            )
            for name, channel in self._channels.items()
        }

    def out_of_range(self, upload: Tensors) -> str:
        """Why the protocol would refuse the upload, as the end of a sentence, or ''."""
        for name, channel in self._channels.items():
            bound, values = _bound(channel), upload[name]
            if bound and values.size and not 0 <= values.min() <= int(values.max()) < bound:
                return f"has values in {name!r} outside the secure sum's range, 0 to {bound - 1}"
        return ""

    def add(self, left: Tensors, right: Tensors) -> Tensors:
        """Adds as uint64, with a missing tensor as zeros.

        Only a fixed modulus wraps the sum. In the other schemes the modulus grows with the shard.
        """
        total = {}
        for name, channel in self._channels.items():
            zeros = np.zeros(self.specs[name].shape or (), np.uint64)
            total[name] = left.get(name, zeros) + right.get(name, zeros).astype(np.uint64)
            if modulus := channel.secure_aggregand.fixed_modulus.modulus:
                total[name] = total[name] % np.uint64(modulus)
        return total

    def feeds(self, values: Tensors) -> Tensors:
        """The values as feeds for the op's restore."""
        return {
            channel.restore_name: np.asarray(values[name]).astype(self.specs[name].dtype)
            for name, channel in self._channels.items()
        }


def _bound(channel: SideChannel) -> int:
    """What one client's values must stay below; 0 where the plan does not say."""
    aggregand = channel.secure_aggregand
    if aggregand.quantized_input_bitwidth:
        return 1 << aggregand.quantized_input_bitwidth
    return aggregand.fixed_modulus.modulus or aggregand.modulus_times_shard_size.base_modulus
