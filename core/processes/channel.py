"""Function calls between two of fedbeam's processes, in both directions.

While one side waits for its call, it runs those that the other side makes. That is how a worker
reaches its caller's log, progress bar and providers.
"""

import contextlib
import pickle
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import cloudpickle

Result = TypeVar("Result")


class ChannelClosedError(Exception):
    """The other process has hung up, or died."""


class RemoteTracebackError(Exception):
    """The `__cause__` of an error from the other process: its text shows where that was raised."""


class _Request(NamedTuple):
    call: bytes
    """The function and its arguments, pickled apart so that a failure to load them is answered."""
    wants_reply: bool


class _Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    traceback: str = ""


class Channel:
    """One end of a socket pair. Any thread may use it."""

    def __init__(self, end: socket.socket) -> None:
        self._connection = Connection(end.detach())
        self._lock = threading.RLock()
        self.is_answering = False
        """Whether a call that the other process waits for is running here."""

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns what the function returns in the other process, or raises what it raises."""
        with self._lock:
            self._send(_Request(cloudpickle.dumps((function, arguments)), wants_reply=True))
            while isinstance(message := self._receive(), _Request):
                self._run(message)
        if message.error is not None:
            raise message.error from RemoteTracebackError(f"\n{message.traceback}")
        return message.result

    def notify(self, function: Callable[..., object], *arguments: Any) -> None:
        """Like `call`, without waiting for the function."""
        self._send(_Request(cloudpickle.dumps((function, arguments)), wants_reply=False))

    def answer(self) -> None:
        """Waits for one call from the other process, and runs it."""
        request = self._receive()
        assert isinstance(request, _Request)
        self._run(request)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _run(self, request: _Request) -> None:
        if not request.wants_reply:
            function, arguments = pickle.loads(request.call)
            function(*arguments)
            return
        try:
            try:
                self.is_answering = True
                function, arguments = pickle.loads(request.call)
                reply = cloudpickle.dumps(_Reply(function(*arguments)))
            finally:
                self.is_answering = False
        except BaseException as error:
            trace = "".join(traceback.format_exception(error))
            reply = cloudpickle.dumps(_Reply(None, _portable(error), trace))
        with contextlib.suppress(ChannelClosedError):  # It gave up, and may have sent the reason.
            self._send_bytes(reply)

    def _send(self, request: _Request) -> None:
        self._send_bytes(cloudpickle.dumps(request))

    def _send_bytes(self, content: bytes) -> None:
        with self._lock, _noticing_hang_up():
            self._connection.send_bytes(content)

    def _receive(self) -> _Request | _Reply:
        with _noticing_hang_up():
            content = self._connection.recv_bytes()
        return pickle.loads(content)


@contextlib.contextmanager
def _noticing_hang_up() -> Iterator[None]:
    """Other kinds of OSError, such as a TimeoutError, come from the caller's signal handlers."""
    try:
        yield
    except (EOFError, OSError) as error:
        if isinstance(error, EOFError | ConnectionError) or type(error) is OSError:
            raise ChannelClosedError from error
        raise


def _portable(error: BaseException) -> BaseException:
    """A library's exception may not survive pickling, and would make the caller import it."""
    if type(error).__module__.partition(".")[0] in ("builtins", "fedbeam"):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")
