import logging
import os
import pathlib

import pytest
from hypothesis import settings

from fedbeam.core.processes import owned

# The tests run fedbeam in their own process, as the command does, so that they can reach inside.
# Those of the `guest` fixture, and tests/api, go through the worker process as a user's call does.
owned.take_over()
os.environ["NO_GCE_CHECK"] = "true"  # Keeps google-auth away from the metadata server.

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of real plans and peers' results, which stands beside the checkout."""
    folder = pathlib.Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "fcp").is_dir():
        pytest.skip("needs the reference files in ../shared")
    return folder


@pytest.fixture
def own_log(monkeypatch):
    """Undoes what the command line does to the log."""
    log = logging.getLogger("fedbeam")
    for name in "handlers", "propagate", "level":
        monkeypatch.setattr(log, name, getattr(log, name))


@pytest.fixture
def guest(monkeypatch):
    """Has fedbeam treat this process as a user's."""
    monkeypatch.setattr(owned, "_owned", False)
