"""A worker's way back to the process that called it. In any other process, that is itself."""

import contextlib
import contextvars
import io
import logging
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, TextIO, TypeVar

from fedbeam.core.processes import users_modules
from fedbeam.core.processes.channel import Channel, ChannelClosedError

Result = TypeVar("Result")
Held = TypeVar("Held")

_channels: dict[threading.Thread, Channel] = {}
"""In a worker: the calls under way, by the thread that runs each."""
_held: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("held")
"""In a caller: the objects behind the `CallerObject`s of the call that this thread waits for."""


@contextlib.contextmanager
def answering(channel: Channel) -> Iterator[None]:
    _channels[threading.current_thread()] = channel
    try:
        yield
    finally:
        del _channels[threading.current_thread()]


def _channel() -> Channel | None:
    """This thread's call. A thread that a call has started takes the oldest call under way."""
    under_way = _channels.copy()
    return under_way.get(threading.current_thread()) or next(iter(under_way.values()), None)


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs a function in the caller, on the thread that waits for this worker."""
    channel = _channel()
    return channel.call(function, *arguments) if channel else function(*arguments)


def notify(function: Callable[..., object], *arguments: Any) -> None:
    """Like `call`, without waiting. It is lost if the caller has stopped listening."""
    if channel := _channel():
        with contextlib.suppress(ChannelClosedError):
            channel.notify(function, *arguments)
    else:
        function(*arguments)


class CallerObject(Generic[Held]):
    """An object that is made in the caller and stays there, until the caller's call returns."""

    def __init__(self, make: Callable[..., Held], *arguments: Any) -> None:
        self._key, self._channel = uuid.uuid4().hex, _channel()
        if self._channel:
            self._channel.call(_hold, self._key, make, arguments)
        else:
            self._here = make(*arguments)

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `method(object, *arguments)`."""
        if self._channel:
            return self._channel.call(_apply, self._key, method, arguments)
        return method(self._here, *arguments)

    def notify(self, method: Callable[..., object], *arguments: Any) -> None:
        """Like `call`, without waiting."""
        if self._channel:
            self._channel.notify(_apply, self._key, method, arguments)
        else:
            method(self._here, *arguments)


@contextlib.contextmanager
def holding_objects() -> Iterator[None]:
    """For the caller, around a call that may make `CallerObject`s."""
    token = _held.set({})
    try:
        yield
    finally:
        _held.reset(token)


def _hold(key: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    _held.get()[key] = make(*arguments)


def _apply(key: str, method: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    return method(_held.get()[key], *arguments)


def forward_output() -> None:
    """Sends this process's log, warnings and prints to its caller, which may be a notebook."""
    logging.getLogger().addHandler(_ForwardingHandler())
    logging.getLogger("fedbeam").setLevel(logging.DEBUG)  # The caller's levels decide.
    warnings.showwarning = _forward_warning
    sys.stdout = _ForwardingStream("stdout", sys.stdout)
    sys.stderr = _ForwardingStream("stderr", sys.stderr)


class _ForwardingHandler(logging.Handler):
    """Forwards fedbeam's records and those of users' code. Libraries stay quiet."""

    def handle(self, record: logging.LogRecord) -> bool:
        is_ours = record.name.partition(".")[0] == "fedbeam"
        if _channel() and (is_ours or users_modules.is_users_file(record.pathname)):
            fields = vars(record) | {"msg": self.format(record), "args": None}
            notify(_log, fields | {"exc_info": None, "exc_text": None, "stack_info": None})
        return True


def _log(fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def _forward_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    built_in = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
    if _channel():
        # The caller's filters may raise it as an error, which then arrives here.
        call(warnings.warn_explicit, str(message), built_in, filename, lineno)


class _ForwardingStream(io.TextIOBase):
    def __init__(self, name: str, original: TextIO) -> None:
        self._name, self._original = name, original

    def write(self, text: str) -> int:
        if _channel():
            notify(_print, self._name, text)
        else:
            print(text, end="", file=self._original, flush=True)
        return len(text)

    def fileno(self) -> int:
        return self._original.fileno()


def _print(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream))
