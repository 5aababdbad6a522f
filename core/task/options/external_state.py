"""`external_state_policy`: what to do about state that outlives one client's turn."""

import logging

from fedbeam.core.errors import InputError
from fedbeam.protos.dataset_options_pb2 import FAIL, WARN, Options

_log = logging.getLogger(__name__)


def report(options: Options, state: str) -> None:
    """Warns, refuses or stays silent. `state` is a sentence that says what the state is."""
    if options.external_state_policy == FAIL:
        raise InputError(f"options.external_state_policy is FAIL, and {state}")
    if options.external_state_policy == WARN:
        _log.warning("%s (options.external_state_policy: IGNORE hides this)", state)
