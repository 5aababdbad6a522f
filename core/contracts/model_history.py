"""What a model has learned from, as far as privacy goes. A delivered model carries it."""

import dataclasses
import hashlib
import json
import math
from typing import Any

from fedbeam.core.contracts.privacy_choices import Release

HISTORY = "fedbeam/history.json"
"""Its name in model.keras, and in the state that a computation is given to save."""


@dataclasses.dataclass(frozen=True)
class ModelHistory:
    """The runs that led to a model. An empty one stands for a model that is public.

    It says nothing about data that was trained on under privacy: even a digest would tell two
    neighbouring data sets apart. So releases always count, whichever clients come next.
    """

    releases: tuple[Release, ...] = ()
    deployed: tuple[Release, ...] = ()
    """Those of the deployments that the runs stood for."""
    unprotected: tuple[str, ...] = ()
    """The `data_digests` of all that the model was trained on without noise."""
    has_gap: bool = False
    """Whether one of the runs left no record."""

    def __add__(self, other: "ModelHistory") -> "ModelHistory":
        return ModelHistory(
            self.releases + other.releases,
            self.deployed + other.deployed,
            tuple(sorted({*self.unprotected, *other.unprotected})),
            self.has_gap or other.has_gap,
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelHistory":
        """Raises ValueError, TypeError or KeyError if the fields are not a history's."""
        return cls(
            tuple(map(_release, fields["releases"])),
            tuple(map(_release, fields["deployed"])),
            tuple(map(str, fields["unprotected"])),
            bool(fields["has_gap"]),
        )


def _release(fields: dict[str, Any]) -> Release:
    release = Release(**fields)
    numbers = release.noise_multiplier, release.count, release.selected, release.population
    is_drawn = (
        release.sampling in ("poisson", "fixed") and 0 < release.selected <= release.population
    )
    if not (
        all(0 <= number < math.inf for number in numbers)
        and 0 <= release.displacement_chance <= 1
        and (release.sampling is None or is_drawn)
    ):
        raise ValueError(f"no run can have made {release}")
    return release


def data_digests(identity: dict[str, Any]) -> tuple[str, ...]:
    """One for the content of each of a data set's files, or of each collection if it has none."""
    parts = identity["files"].values() or identity.get("examples", ())
    described = (json.dumps(part, sort_keys=True).encode() for part in parts)
    return tuple(sorted({hashlib.sha256(each).hexdigest()[:16] for each in described}))
