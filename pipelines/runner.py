"""Runs Beam jobs with the user's flags: on one local engine by default, and quietly."""

import logging
import re
from collections.abc import Callable, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from fedbeam.core import errors
from fedbeam.core.errors import InputError, RunError, suggest

# DirectRunner would first try to download Prism, so both names mean FnApiRunner here.
_LOCAL = {"directrunner", "direct", "fnapirunner", "fnapi"}
_FN_API_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


class Runner:
    """Beam's flags, checked once and used for each job of a command."""

    def __init__(self, beam_flags: Sequence[str] = ()) -> None:
        self.flags = list(beam_flags)
        self.settings = _parse(self.flags)
        self.name = (self.settings["runner"] or "DirectRunner").rpartition(".")[2]
        self.is_local = self.name.lower() in _LOCAL

    @property
    def has_worker_processes(self) -> bool:
        """Whether fanning out can use more than this process's threads."""
        return not self.is_local or self.settings["direct_running_mode"] == "multi_processing"

    def run(self, name: str, build: Callable[[beam.Pipeline], object]) -> None:
        """Builds a job and waits for its end. A worker's FedbeamError is raised as itself."""
        logging.getLogger("apache_beam").setLevel(logging.CRITICAL + 1)
        chosen = {"runner": _FN_API_RUNNER} if self.is_local else {}
        options = PipelineOptions(self.flags, **chosen)
        pipeline = beam.Pipeline(options=options)
        build(pipeline)
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            raise _explain(name, error) from error


def _parse(flags: list[str]) -> dict:
    import argparse

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for section in {cls.__name__: cls for cls in PipelineOptions.__subclasses__()}.values():
        group = parser.add_argument_group(conflict_handler="resolve")
        group.add_value_provider_argument = group.add_argument
        section._add_argparse_args(group)
    try:
        settings, unknown = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from error
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = ["--output", "--set", *(f"--{name}" for name in vars(settings))]
        raise InputError(f"unknown argument {flag}; {suggest(flag, known)}")
    return vars(settings)


def _explain(job: str, error: Exception) -> errors.FedbeamError:
    """Beam passes on a worker's exception with a suffix, or as the text of its traceback."""
    text = re.sub(r" \[while running '.*?'\]", "", str(error)).strip()
    if isinstance(error, errors.FedbeamError):
        return type(error)(text)
    if found := re.findall(r"^(?:\w+: )?fedbeam\.core\.errors\.(\w+): (.*)", text, re.MULTILINE):
        kind, message = found[-1]
        return getattr(errors, kind)(message)
    cause = text.splitlines()[-1] if "Traceback" in text else f"{type(error).__name__}: {text}"
    return RunError(f"the {job} job failed: {cause}")
