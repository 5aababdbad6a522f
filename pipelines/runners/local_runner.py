"""Beam's FnApiRunner, watched so that a worker process that dies is an error and not a hang.

Run as a module, this is such a worker process.
"""

import concurrent.futures
import contextlib
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.worker import sdk_worker, sdk_worker_main
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from fedbeam.core.errors import RunError

# Beam's worker prints a traceback that it also hands to the launcher, which explains it.
sdk_worker.print = lambda *_, **__: None
# If a job fails before a worker has connected, Beam never tells it to stop, and waits for it.
for _handler in (
    worker_handlers.SubprocessSdkWorkerHandler,
    worker_handlers.EmbeddedGrpcWorkerHandler,
):
    _handler.stop_worker = lambda self: self.worker_thread.join(timeout=3)


def run(
    flags: list[str], build: Callable[[beam.Pipeline], object], waiting: Callable[[], None]
) -> None:
    options = PipelineOptions(flags)
    direct = options.view_as(DirectOptions)
    if direct.direct_running_mode != "multi_processing":
        _run(FnApiRunner(), options, build)
        return
    direct.direct_running_mode = "in_memory"  # Or Beam would start its own command, not ours.
    ended: concurrent.futures.Future[None] = concurrent.futures.Future()
    earlier_hook = threading.excepthook

    def end(error: BaseException | None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            ended.set_exception(error) if error else ended.set_result(None)

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        name = failure.thread.name if failure.thread else ""
        if name == "run_worker":
            end(RunError(f"a worker process died ({failure.exc_value}); it may be out of memory"))
        elif name == "beam job":
            end(failure.exc_value)
        elif not name.startswith(("beam_", "read_grpc")):  # Those only echo a worker's death.
            earlier_hook(failure)

    def job() -> None:
        command = f"exec {shlex.quote(sys.executable)} -m {__name__}"
        environment = SubprocessSDKEnvironment.from_command_string(command)
        _run(FnApiRunner(default_environment=environment), options, build)
        end(None)

    threading.excepthook = on_thread_error
    try:
        threading.Thread(target=job, name="beam job", daemon=True).start()
        while not concurrent.futures.wait([ended], timeout=1).done:
            waiting()
        ended.result()
    finally:
        _stop_workers()
        threading.excepthook = earlier_hook


def _run(
    runner: FnApiRunner, options: PipelineOptions, build: Callable[[beam.Pipeline], object]
) -> None:
    pipeline = beam.Pipeline(runner, options)
    build(pipeline)
    pipeline.run().wait_until_finish()


def _stop_workers() -> None:
    """Ends the workers that outlive a failed job, and the threads that wait on them."""
    import psutil

    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if __name__ in child.cmdline():
                child.kill()
    for thread in threading.enumerate():
        if thread.name in ("run_worker", "beam_control_read", "read_grpc_client_inputs"):
            thread.join(timeout=2)


def _leave_with_launcher() -> None:
    launcher = os.getppid()
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # The launcher stops the job in good order.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_launcher, daemon=True).start()
    sdk_worker_main.main([])
