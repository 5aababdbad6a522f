"""The privacy choices of a new run, and those of a stored one."""

import json
from typing import Any

from fedbeam.core import randomness
from fedbeam.core.contracts.privacy_choices import PrivacyChoices


def new_choices(task_identity: dict[str, Any], data_identities: dict[str, Any]) -> PrivacyChoices:
    """Draws the noise from the task, which has the seed, and the data together.

    Two runs that shared their noise would cancel it when one is subtracted from the other.
    """
    contents = {}
    for name, source in data_identities.items():  # A file counts by content, whatever its name.
        digests = sorted(json.dumps(each, sort_keys=True) for each in source["files"].values())
        contents[name] = source | {"files": digests}
    described = json.dumps([task_identity, contents], sort_keys=True)
    return PrivacyChoices(int.from_bytes(randomness.stream(0, "noise seed", described).bytes(16)))


def stored_choices(
    choices: dict[str, Any] | None, privacy: dict[str, Any] | None
) -> PrivacyChoices:
    """From run.json's `privacy_choices` and `privacy`. Release 0.2.0 stored only the second."""
    if choices:
        return PrivacyChoices.from_json(choices)
    multiplier = (privacy or {}).get("noise_multiplier")
    return PrivacyChoices(defaults_version=1, solved_multiplier=multiplier)
