"""The installed `fedbeam` command, which sets its process up in ways that the functions do not."""

import pathlib
import subprocess
import sys

FEDBEAM = pathlib.Path(sys.executable).with_name("fedbeam")


def fedbeam(*arguments):
    """Its standard output. It must succeed."""
    return subprocess.check_output([FEDBEAM, *arguments], text=True, timeout=240)
