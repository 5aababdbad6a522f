"""Each test fails if the private interface of Beam that it covers has moved."""

import inspect

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import data_plane, sdk_worker

from fedbeam.core.internals import beam_api
from fedbeam.pipelines.runners.beam_runner import BeamRunner

# The Dataflow client is covered by tests/pipelines/runners/cloud, and the worker process, with the
# names of its threads, by tests/pipelines/runners/test_workers.py.


def test_the_parser_knows_beams_flags_and_no_others():
    flags = ["--direct_num_workers=3", "--region=here", "--runer=x"]
    settings, unknown = beam_api.flag_parser().parse_known_args(flags)
    assert (settings.direct_num_workers, settings.region, unknown) == (3, "here", ["--runer=x"])


def test_what_is_patched_is_still_there():
    for handler in "SubprocessSdkWorkerHandler", "EmbeddedGrpcWorkerHandler":
        source = inspect.getsource(getattr(worker_handlers, handler))
        assert "def stop_worker" in source and "self.worker_thread.join()" in source
        assert f"name='{beam_api.WORKER_THREAD}'" in source
    assert "print(traceback_string" in inspect.getsource(sdk_worker)


def test_the_threads_that_read_from_a_worker_have_these_names():
    source = inspect.getsource(worker_handlers) + inspect.getsource(data_plane)
    assert [name for name in beam_api.READER_THREADS if f"'{name}'" not in source] == []


@pytest.mark.parametrize("patched", [True, False])
def test_a_threaded_worker_has_no_timer_that_flushes_its_output(monkeypatch, patched):
    """With a timer of 1 ms, most such jobs read a cut element."""
    monkeypatch.setattr(worker_handlers, "DATA_BUFFER_TIME_LIMIT_MS", 1)
    beam_api.patch_local_runner.cache_clear()
    if not patched:
        monkeypatch.setattr(beam_api, "patch_local_runner", lambda: None)
    timers = []
    stream = data_plane.TimeBasedBufferingClosableOutputStream
    monkeypatch.setattr(stream, "_schedule_periodic_flush", lambda self: timers.append(self))
    runner = BeamRunner(["--direct_running_mode=multi_threading", "--direct_num_workers=2"])
    runner.run("shuffle", lambda pipeline: pipeline | beam.Create(range(99)) | beam.Reshuffle())
    assert (timers == []) == patched
