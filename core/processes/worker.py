"""A child process that runs the functions that it is sent, several at a time."""

import contextlib
import gc
import os
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fedbeam.core.errors import RunError
from fedbeam.core.processes import allocator, caller, interrupts, startup
from fedbeam.core.processes.channel import Channel, ChannelClosedError, RemoteTracebackError

Result = TypeVar("Result")

_ON_MAIN_THREAD, _ON_NEW_THREAD = b"m", b"t"
_MOST_SIGNALS = 2
"""One signal stops a run after its round, and a second at once. A third kills the worker."""
_IDLE_SECONDS = 1


class Worker:
    """The parent's handle on the process, which ends when the handle or the parent does.

    Each call has a socket of its own, whose far end is passed over the child's standard input.
    """

    def __init__(self, purpose: str) -> None:
        """`purpose` names the process in messages, such as "fedbeam's worker process"."""
        self._purpose, self._parent = purpose, os.getpid()
        self._control, far_end = socket.socketpair()
        with far_end:
            # In a process group of its own, a terminal's Ctrl-C reaches it only through `call`.
            self._process = subprocess.Popen(
                startup.command(f"{__name__}:serve"), stdin=far_end.fileno(), process_group=0
            )
        self.was_cut_short = False
        """Whether a signal has stopped it at an arbitrary point, such as within an import."""
        self.stop = weakref.finalize(self, _stop, self._process, self._control, self._parent)

    @property
    def is_usable(self) -> bool:
        """False once it has died, and in a fork of its parent."""
        return os.getpid() == self._parent and self._process.poll() is None

    def call(
        self, function: Callable[..., Result], *arguments: Any, interruptible: bool = False
    ) -> Result:
        """Runs the function in the worker. Raises RunError if the worker dies.

        An `interruptible` call from the main thread runs on the worker's main thread, and gets
        this process's SIGINT and SIGTERM.
        """
        interruptible = interruptible and threading.current_thread() is threading.main_thread()
        try:
            with (
                contextlib.closing(self._connect(interruptible)) as channel,
                caller.holding_objects(),
            ):
                if not interruptible:
                    return channel.call(function, *arguments)
                channel.answer()  # The worker says when its signal handlers are in place.
                with self._forwarding_signals(channel):
                    return channel.call(function, *arguments)
        except ChannelClosedError:
            self.stop()
            raise RunError(
                f"{self._purpose} died, with status {self._process.returncode}; "
                "it may be out of memory"
            ) from None

    def _connect(self, on_main_thread: bool) -> Channel:
        near_end, far_end = socket.socketpair()
        with near_end, far_end:
            thread = _ON_MAIN_THREAD if on_main_thread else _ON_NEW_THREAD
            try:
                socket.send_fds(self._control, [thread], [far_end.fileno()])
            except OSError as error:
                raise ChannelClosedError from error
            return Channel(near_end)

    @contextlib.contextmanager
    def _forwarding_signals(self, channel: Channel) -> Iterator[None]:
        received: list[int] = []

        def forward(number: int) -> None:
            received.append(number)
            # Where the worker waits for code that runs here, it is that code which must stop.
            if channel.is_answering or len(received) > _MOST_SIGNALS:
                interrupts.stop_at_once(number)
            self._process.send_signal(number)

        try:
            with interrupts.handling(forward):
                yield
        except BaseException as error:
            if not isinstance(error.__cause__, RemoteTracebackError):  # It must not run on unseen.
                self.stop()
            is_orderly = isinstance(error, interrupts.Interrupted) and error.is_orderly
            if received and not is_orderly:
                self.was_cut_short = True
                raise interrupts.Interrupted(received[0]) from None
            raise
        if received:  # The call ended before it could be stopped; the caller still must stop.
            interrupts.stop_at_once(received[0])


def _stop(process: subprocess.Popen[bytes], control: socket.socket, parent: int) -> None:
    control.close()
    if os.getpid() == parent:
        process.kill()
        process.wait()


def serve() -> None:
    """The worker's main thread. It runs the interruptible calls, as only it receives signals."""
    control = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    caller.forward_output()
    waiting: queue.SimpleQueue[Channel] = queue.SimpleQueue()
    threading.Thread(target=_accept, args=[control, waiting], daemon=True).start()
    while True:
        try:
            channel = waiting.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            gc.collect()
            allocator.release_memory()
            channel = waiting.get()
        with (
            contextlib.suppress(ChannelClosedError, interrupts.Interrupted),
            contextlib.closing(channel),
            interrupts.handling(interrupts.stop_at_once),
        ):
            channel.notify(_ready)
            _answer(channel)


def _accept(control: socket.socket, main_thread: queue.SimpleQueue[Channel]) -> None:
    while True:
        thread, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # The parent is gone.
            os._exit(0)
        os.set_inheritable(descriptors[0], False)
        channel = Channel(socket.socket(fileno=descriptors[0]))
        if thread == _ON_MAIN_THREAD:
            main_thread.put(channel)
        else:
            threading.Thread(target=_answer, args=[channel], daemon=True).start()


def _answer(channel: Channel) -> None:
    with (
        contextlib.suppress(ChannelClosedError),
        contextlib.closing(channel),
        caller.answering(channel),
    ):
        channel.answer()


def _ready() -> None:
    """Does nothing: that it is called is the message."""
