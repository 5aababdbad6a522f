"""Measures commands and functions, each in a process of its own, and prints tables.

On Linux a child's peak memory is never less than its parent's, so a script that measures must stay
small: it makes its data with `apart`.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil

from fedbeam.core.results.run import Run

FEDBEAM = pathlib.Path(sys.executable).with_name("fedbeam")
WARM_UP = 2
"""The rounds that a steady time leaves out."""

_MAXRSS_PER_MB = 1 << (20 if sys.platform == "darwin" else 10)


@dataclasses.dataclass(frozen=True)
class Usage:
    began: float
    """By the wall clock."""
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """The largest process's exact peak or, if greater, the whole tree's, sampled each second."""
    round_1_seconds: float | None
    """From the command to its line "Round 1 of N"."""


def measure(command: Sequence[object], status: int = 0) -> Usage:
    """Exits, showing the command's output, if it ends with any other status."""
    words, began = [str(word) for word in command], time.time()
    # Without bytecode, imports take several times as long as they do in an ordinary install.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables
    )
    ended, samples, lines, round_1 = threading.Event(), [0.0], [], None
    threading.Thread(target=_sample_tree, args=(process.pid, ended, samples), daemon=True).start()
    for line in process.stdout or ():
        lines.append(line.decode(errors="replace"))
        if round_1 is None and b"Round 1 of " in line:
            round_1 = time.time() - began
    _, ending, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.time() - began, os.waitstatus_to_exitcode(ending)
    ended.set()
    if process.returncode != status:
        sys.exit(f"{''.join(lines[-40:])}{' '.join(words)} ended with {process.returncode}")
    peak = max(usage.ru_maxrss / _MAXRSS_PER_MB, *samples)
    return Usage(began, seconds, usage.ru_utime + usage.ru_stime, peak, round_1)


def _sample_tree(pid: int, ended: threading.Event, samples: list[float]) -> None:
    """By proportional set size where there is one, so that shared pages count once."""
    while not ended.wait(1):
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            if children := root.children(recursive=True):
                sizes = [process.memory_full_info() for process in (root, *children)]
                samples.append(sum(getattr(size, "pss", size.rss) for size in sizes) / 2**20)


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_PER_MB


def apart(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, from a new process, and that process's peak memory in MB."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def run_command(task: pathlib.Path, output: pathlib.Path, *settings: str) -> list[object]:
    return [FEDBEAM, "run", task, "--output", output, *(["--set", *settings] if settings else [])]


def round_seconds(output: pathlib.Path) -> np.ndarray:
    return Run(output).rounds.sort_by("round")["seconds"].to_numpy()


def steady(seconds: np.ndarray) -> np.ndarray:
    """A run too short to have steady rounds gives its last."""
    return seconds[min(WARM_UP, len(seconds) - 1) :]


def parser(description: str | None) -> argparse.ArgumentParser:
    """With the flags of every script that writes the workloads."""
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    fashion = "Fashion-MNIST's idx files; by default Debian's, or else Keras's download"
    flags.add_argument("--fashion", type=pathlib.Path, metavar="DIR", help=fashion)
    flags.add_argument("--keep", type=pathlib.Path, metavar="DIR", help="keep tasks and runs here")
    return flags


@contextlib.contextmanager
def scratch(keep: pathlib.Path | None) -> Iterator[pathlib.Path]:
    """A new folder: inside `keep`, where it stays, or else a temporary one."""
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        yield pathlib.Path(tempfile.mkdtemp(dir=keep)).absolute()
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield pathlib.Path(folder)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*titles: str) -> None:
    """Starts a Markdown table."""
    print()
    print_row(titles)
    print("|---" * len(titles) + "|")
