import pytest


@pytest.fixture
def bench(tmp_path):
    from tests.core.plans.building import Bench

    return Bench(tmp_path)
