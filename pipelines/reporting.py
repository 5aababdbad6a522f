"""`fedbeam report`: one offline page about some runs, and their metrics for TensorBoard."""

import os
from collections.abc import Sequence

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.report import page, sweep
from fedbeam.core.report.tensorboard import write_events
from fedbeam.core.report.views import open_views
from fedbeam.core.results.run import Run

NAME = "report.html"

PathLike = str | os.PathLike[str]
Runs = Run | PathLike | Sequence[Run | PathLike]


def report(runs: Runs, output: PathLike | None = None, tensorboard: PathLike | None = None) -> str:
    """Writes the page, by default as report.html in the first folder, and returns its path.

    The folders are those of runs, which overlay, or of a sweep, an export or a TFLite benchmark.
    `output` is an .html file or a folder. With `tensorboard`, calls `to_tensorboard` too.
    """
    folders = _folders(runs)
    path = files.absolute(output or folders[0])
    if not path.lower().endswith((".html", ".htm")):
        if output and files.stat(path):
            raise InputError(f"{path} is a file, and the output must be an .html file or a folder")
        path = files.join(path, NAME)
    content = page.page(folders).encode(errors="replace")
    try:
        files.write(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another output") from error
    if tensorboard:
        to_tensorboard(folders, tensorboard)
    return path


def to_tensorboard(runs: Runs, logdir: PathLike) -> str:
    """Writes each run's `rounds/`, and each trial's of a sweep, to its own folder in `logdir`."""
    folders = [
        run
        for folder in _folders(runs)
        for run in (sweep.trials(folder) if sweep.is_sweep(folder) else [folder])
    ]
    logdir = files.absolute(logdir)
    try:
        for view in open_views(folders):
            write_events(view, files.join(logdir, view.name))
    except OSError as error:
        raise InputError(f"cannot write to {logdir}: {error.strerror}") from error
    return logdir


def _folders(runs: Runs) -> list[str]:
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    if not given:
        raise InputError("give at least one run's folder")
    paths = (run.folder if isinstance(run, Run) else files.absolute(run) for run in given)
    return list(dict.fromkeys(paths))
