"""User-level differential privacy: DP-FedAvg (McMahan et al., 2018) and DP-FTRL."""

import numpy as np
from numpy.typing import DTypeLike

from fedbeam.core.contracts.computation import RunContext
from fedbeam.core.stages.clipping import Clip
from fedbeam.core.stages.round_noise import RoundNoise, split_noise
from fedbeam.core.stages.stage import Tally


class PrivateClip(Clip):
    """Clips on the client, and adds noise on the server in every round, even an empty one.

    The stage after it must give the plain sum over the fixed cohort size. What is noised is the
    sum in units of the round's bound, together with the centred count of unclipped updates. So
    one multiplier accounts for both, and tree noise stays valid while the bound adapts.
    """

    reports = ("clip_norm", "noise_stddev")

    def __init__(self, context: RunContext, size: int, dtype: DTypeLike):
        privacy = context.task.privacy
        adaptive = privacy.adaptive_clip if privacy.HasField("adaptive_clip") else None
        super().__init__(privacy.clip_norm, adaptive)
        self._mechanism, self._seed = privacy.mechanism, context.task.seed
        self._cohort_size = float(context.cohort_size)
        self._zeros = np.broadcast_to(np.zeros((), dtype), size)
        self._multiplier, self._count_stddev = float(context.noise_multiplier), 0.0
        if adaptive is not None:
            if adaptive.HasField("count_stddev"):
                self._count_stddev = adaptive.count_stddev
            elif self._multiplier:
                self._count_stddev = self._cohort_size / 20
            self._multiplier = split_noise(self._multiplier, self._count_stddev)

    def server(self, tally: Tally) -> None:
        bound = float(tally.state["clip_norm"])
        stddev = self._multiplier * bound / self._cohort_size
        tally.columns |= {"clip_norm": bound, "noise_stddev": stddev}
        noise = RoundNoise(self._mechanism, self._seed, tally.round)
        if stddev:
            tally.update = noise.add(self._zeros if tally.update is None else tally.update, stddev)
        centred = tally.contributors / 2 - tally.columns["clipped"]
        self.adapt(tally, 0.5 + (centred + self._count_stddev * noise.scalar) / self._cohort_size)
