"""A run of 0.2.0 resumes where today's readers give the examples that it read, and only there.

0.2.0/text/ has two runs of two rounds on a CSV file. In `changed`, a cell has spaces within its
quotes, which 0.2.0 dropped.
"""

import pathlib
import shutil

import pytest

from fedbeam import InputError, Run, simulate

RUNS = pathlib.Path(__file__).parent / "0.2.0"


def resume(folder, rounds=4):
    return simulate(folder / "task.yaml", folder / "run", {"training.rounds": rounds})


def test_the_same_examples_resume_and_then_need_the_old_store_no_more(tmp_path):
    folder = shutil.copytree(RUNS / "text/same", tmp_path / "same")
    assert resume(folder).rounds.num_rows == 4
    shutil.rmtree(folder / "run/store")
    assert resume(folder, 5).rounds.num_rows == 5


def test_other_examples_are_refused_each_time(tmp_path):
    folder = shutil.copytree(RUNS / "text/changed", tmp_path / "changed")
    for _ in range(2):
        with pytest.raises(InputError, match=r"read data\.files in another way: column 'word'"):
            resume(folder)
    assert Run(folder / "run").rounds.num_rows == 2


def test_without_the_old_store_only_files_that_are_read_alike_resume(tmp_path):
    text, table = (shutil.copytree(RUNS / k, tmp_path / k) for k in ("text/same", "query"))
    for folder in text, table:
        shutil.rmtree(folder / "run/store")
    assert resume(table).rounds.num_rows == 4
    with pytest.raises(InputError, match="cannot be compared"):
        resume(text)
