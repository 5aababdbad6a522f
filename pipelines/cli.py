"""The `fedbeam` command: its arguments, its log and its exit status."""

import argparse
import functools
import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from fedbeam.core.errors import FedbeamError, InputError, RunError
from fedbeam.core.processes import interrupts, owned
from fedbeam.pipelines import commands

_EXITS = """exit status: 0 success, 2 bad input, 3 the run failed, 4 a threshold was missed,
130 or 143 stopped by a signal. FEDBEAM_DEBUG=1 shows tracebacks."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fedbeam",
        description="Simulates federated learning and analytics on Apache Beam.",
        epilog=_EXITS,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (action, arguments, takes_beam_flags) in commands.COMMANDS.items():
        command = choices.add_parser(
            name,
            help=action.__doc__,
            description=action.__doc__,
            epilog="Other flags go to Beam, such as --runner." if takes_beam_flags else None,
            allow_abbrev=False,
        )
        for flag, settings in arguments.items():
            spellings = ["-o", flag] if flag == "--output" else [flag]
            command.add_argument(*spellings, **settings)
        command.set_defaults(action=action, takes_beam_flags=takes_beam_flags)
    return parser


def _one_flag_per_change(argv: Sequence[str]) -> list[str]:
    """Rewrites `--set a=1 b=2` as `--set=a=1 --set=b=2`.

    Otherwise argparse would take a task file that follows for a third change.
    """
    words: list[str] = []
    for word in argv:
        previous = words[-1] if words else ""
        if word.startswith("-"):
            words.append(word)
        elif previous == "--set":
            words[-1] = f"--set={word}"
        elif previous.startswith("--set=") and "=" in word:
            words.append(f"--set={word}")
        else:
            words.append(word)
    return words


def _start_log() -> None:
    handler = logging.StreamHandler()
    on_terminal = "\r\x1b[K%(message)s"  # It first wipes a progress bar off the line.
    layout = on_terminal if sys.stderr.isatty() else "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S"))
    log = logging.getLogger("fedbeam")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@functools.cache
def _warn_once(text: str) -> None:
    """A library's warning, without the path and the line of its source."""
    logging.getLogger("fedbeam").warning("%s", text)


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, FedbeamError | interrupts.Interrupted):
        return error.exit_code, str(error)
    if isinstance(error, OSError | MemoryError):
        return RunError.exit_code, str(error) or "out of memory"
    return 1, f"unexpected {type(error).__name__}: {error} (FEDBEAM_DEBUG=1 shows where)"


def main(argv: Sequence[str] | None = None, is_whole_process: bool = False) -> int:
    parser = _parser()
    args, unknown = parser.parse_known_args(
        _one_flag_per_change(sys.argv[1:] if argv is None else argv)
    )
    args.beam_flags, args.is_whole_process = unknown, is_whole_process
    if args.version:
        from importlib.metadata import version

        print("fedbeam", version("fedbeam"))
        return 0
    if "action" not in args:
        parser.print_help(sys.stderr)
        return InputError.exit_code
    _start_log()
    args.printed = False
    try:
        if args.beam_flags and not args.takes_beam_flags:
            raise InputError(f"unknown argument {args.beam_flags[0]}")
        with interrupts.handling(interrupts.stop_at_once), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
            args.action(args)
    except (Exception, interrupts.Interrupted) as error:
        if os.environ.get("FEDBEAM_DEBUG"):
            raise
        status, message = _explain(error)
        print(f"fedbeam: {message}", file=sys.stderr)
        if getattr(args, "json", False) and not args.printed:
            print(json.dumps({"status": "error", "exit_code": status, "message": message}))
        return status
    return 0


def console() -> int:
    """The installed command. It owns its process, and sets that up for a quick start."""
    owned.take_over()
    status = main(is_whole_process=True)
    gc.freeze()  # Spares the collections at exit.
    return status
