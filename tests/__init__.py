"""The test suite. Its folders mirror the source tree."""

import pathlib

ROOT = pathlib.Path(__file__).resolve().parents[1]
"""The checkout."""
