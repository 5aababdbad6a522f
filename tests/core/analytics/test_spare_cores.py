"""SQL that runs in another process while this one is busy."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from fedbeam.core.analytics import spare_cores
from fedbeam.core.errors import InputError, RunError
from tests.core.analytics.harness import Clients, run

POPULATION = Clients({"v": pa.int64()}, [[(1,), (2,)], [(2**62,), (2**62,)], [(4,)]])


def answer(key):
    sql = f"SELECT {key} AS k, SUM(v) AS v FROM examples"
    return run(POPULATION, {"client_sql": sql, "group_by": "k", "sum": "v"})


@pytest.fixture
def elsewhere(monkeypatch):
    """Calls a function on a second thread, with one core to spare."""
    monkeypatch.setattr(spare_cores, "_spare_cores", threading.Semaphore(1))

    def call(function, *arguments):
        with spare_cores._here:
            return pool.submit(function, *arguments).result(timeout=120)

    with ThreadPoolExecutor(1) as pool:
        yield call


def test_another_process_gives_the_same_rows_failures_and_errors(elsewhere):
    assert spare_cores.call(os.getpid) == os.getpid() != elsewhere(spare_cores.call, os.getpid)
    here, there = answer("random()"), elsewhere(answer, "random()")
    assert there.result == here.result and sorted(here.result["v"].to_pylist()) == [3, 4]
    assert there.outcomes.messages.tolist() == [None, "the query failed: integer overflow", None]
    with pytest.raises(InputError, match="not UTF-8"):
        elsewhere(answer, "CAST(x'ff' AS TEXT)")
    with pytest.raises(RunError, match="died, with status 7"):
        elsewhere(spare_cores.call, os._exit, 7)


def test_the_process_ends_with_its_thread(monkeypatch):
    spare = threading.Semaphore(1)
    monkeypatch.setattr(spare_cores, "_spare_cores", spare)
    with spare_cores._here, ThreadPoolExecutor(1) as pool:
        child = pool.submit(spare_cores.call, os.getpid).result()
    assert spare.acquire(timeout=30)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
