"""Beam's FnApiRunner, watched so that a worker process that dies is an error and not a hang."""

import concurrent.futures
import contextlib
import shlex
import threading
from collections.abc import Callable

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from fedbeam.core.errors import RunError
from fedbeam.core.internals import beam_api
from fedbeam.core.processes import startup

BuildPipeline = Callable[[beam.Pipeline], object]
"""Applies a job's transforms to an empty pipeline."""

_WORKER_ENTRY = f"{beam_api.__name__}:{beam_api.run_sdk_worker.__name__}"
_JOB_THREAD = "beam job"


def run(flags: list[str], build: BuildPipeline, waiting: Callable[[], None]) -> None:
    """`waiting` is called about once a second, while the job runs in other processes."""
    beam_api.patch_local_runner()
    options = PipelineOptions(flags)
    direct = options.view_as(DirectOptions)
    if direct.direct_running_mode == "multi_processing":
        direct.direct_running_mode = "in_memory"  # Or Beam would start its own command, not ours.
        _run_in_processes(options, build, waiting)
    else:
        _run(FnApiRunner(), options, build)


def _run(runner: FnApiRunner, options: PipelineOptions, build: BuildPipeline) -> None:
    pipeline = beam.Pipeline(runner, options)
    build(pipeline)
    pipeline.run().wait_until_finish()


def _run_in_processes(
    options: PipelineOptions, build: BuildPipeline, waiting: Callable[[], None]
) -> None:
    """Beam waits forever for a dead worker, so the job runs on a thread and this one watches."""
    ended: concurrent.futures.Future[None] = concurrent.futures.Future()
    earlier_hook = threading.excepthook

    def end(error: BaseException | None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # The first end counts.
            if error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        name = failure.thread.name if failure.thread else ""
        if name == beam_api.WORKER_THREAD:
            end(RunError(f"a worker process died ({failure.exc_value}); it may be out of memory"))
        elif name == _JOB_THREAD:
            end(failure.exc_value)
        elif not name.startswith(beam_api.CONNECTION_THREADS):
            earlier_hook(failure)

    def job() -> None:
        command = "exec " + shlex.join(startup.command(_WORKER_ENTRY))
        environment = SubprocessSDKEnvironment.from_command_string(command)
        _run(FnApiRunner(default_environment=environment), options, build)
        end(None)

    threading.excepthook = on_thread_error
    try:
        threading.Thread(target=job, name=_JOB_THREAD, daemon=True).start()
        while not concurrent.futures.wait([ended], timeout=1).done:
            waiting()
        ended.result()
    finally:
        _stop_workers()
        threading.excepthook = earlier_hook


def _stop_workers() -> None:
    """Ends the workers that outlive a failed job, and the threads that wait on them."""
    import psutil

    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if _WORKER_ENTRY in child.cmdline():
                child.kill()
    for thread in threading.enumerate():
        if thread.name in (beam_api.WORKER_THREAD, *beam_api.READER_THREADS):
            thread.join(timeout=2)
