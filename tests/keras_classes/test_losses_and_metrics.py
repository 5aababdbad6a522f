"""The losses, metrics, constraints and regularisers."""

import pytest

from tests.keras_classes.page import groups
from tests.keras_classes.walk import assert_matches_fit


@pytest.mark.parametrize(
    ("names", "path"), [*groups(lambda name, path: not name.startswith("layers."))]
)
def test_each_matches_fit_on_every_path_that_takes_it(tmp_path, monkeypatch, names, path):
    assert_matches_fit(tmp_path, monkeypatch, names, path)
