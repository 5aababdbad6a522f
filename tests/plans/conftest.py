import pytest


@pytest.fixture
def bench(tmp_path):
    from tests.plans.building import Bench

    return Bench(tmp_path)
