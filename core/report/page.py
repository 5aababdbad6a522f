"""Puts the sections in order, and renders them."""

import functools
import importlib.resources
import os
from collections.abc import Sequence

import jinja2

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.report import artifacts, client_data, clients, curves, elements, headline, sweep
from fedbeam.core.report.elements import Section
from fedbeam.core.report.views import RunView, has_private, open_views
from fedbeam.core.results import record

MAX_RUNS = 10


def is_run(folder: str) -> bool:
    return files.stat(files.join(folder, record.NAME)) is not None


def page(folders: Sequence[str]) -> str:
    """A whole HTML document about runs, sweeps, exports and benchmarks."""
    sweeps = list(filter(sweep.is_sweep, folders))
    runs = [folder for folder in folders if folder not in sweeps and is_run(folder)]
    for folder in folders:
        if folder not in (*runs, *sweeps) and not artifacts.device([folder]).blocks:
            raise InputError(f"{folder} is not the folder of a run, a sweep or a TFLite benchmark")
    if len(runs) > MAX_RUNS:
        raise InputError(f"a report overlays up to {MAX_RUNS} runs; for more, use a sweep")
    private = has_private([*runs, *(trial for folder in sweeps for trial in sweep.trials(folder))])
    sections = [section for folder in sweeps for section in sweep.sweep_sections(folder, private)]
    on_device = artifacts.device([folder for folder in folders if folder not in sweeps])
    views = open_views(runs, private) if runs else []
    if views:
        sections += [
            headline.result(views),
            artifacts.analytics(views),
            artifacts.analytics_error(views),
            curves.by_round(views),
            curves.by_time(views),
            clients.spread(views),
            clients.outcomes(views),
            client_data.population(views),
            curves.traffic(views),
            curves.other_measurements(views),
        ]
    sections.append(on_device)
    if views:
        sections.append(headline.details(views))
    names = [os.path.basename(folder) for folder in folders if folder not in runs]
    title = ", ".join(names + [view.name for view in views])
    return render(title, describe(views[0]) if len(folders) == len(views) == 1 else "", sections)


def describe(view: RunView) -> str:
    took = elements.duration(view.total("seconds"))
    seed = "" if view.hides_clients else f" · seed {view.record['seed']}"
    return f"{headline.status(view)} in {took}{seed}"


def render(title: str, subtitle: str, sections: Sequence[Section], whole: bool = True) -> str:
    """Empty sections are left out. Unless `whole`, a fragment to stand inside another page."""
    sections = [section for section in sections if section.blocks]
    return _template().render(title=title, subtitle=subtitle, sections=sections, whole=whole)


@functools.cache
def _template() -> jinja2.Template:
    folder = importlib.resources.files(__package__)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["kind"] = lambda block: type(block).__name__.lower()
    style = (folder / "page.css").read_text("utf-8")
    return environment.from_string((folder / "page.html").read_text("utf-8"), {"style": style})
