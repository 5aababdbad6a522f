"""The top of the report, as a fragment that a notebook shows for a result."""

import os

from fedbeam.core import files
from fedbeam.core.report import artifacts, curves, headline, page, sweep
from fedbeam.core.report.views import has_private, open_views


def html(folder: str | os.PathLike[str]) -> str:
    """A run's or a sweep's result and main curves. It reads no per-client rows."""
    folder = files.absolute(folder)
    name = os.path.basename(folder)
    if sweep.is_sweep(folder):
        sections = sweep.sweep_sections(folder, has_private(sweep.trials(folder)))
        return page.render(name, "", sections[:1], whole=False)
    views = open_views([folder])
    sections = [headline.result(views), artifacts.analytics(views), curves.by_round(views, limit=3)]
    return page.render(name, page.describe(views[0]), sections, whole=False)
