import sys

import pytest

from fedbeam.core import user_code
from fedbeam.core.task.bundling import bundle_code
from fedbeam.core.task.reading import read_task


@pytest.mark.parametrize("first_is_on_the_path", [False, True])
def test_each_task_gets_the_modules_beside_it(tmp_path, monkeypatch, first_is_on_the_path):
    monkeypatch.setattr(user_code, "folders", [])
    monkeypatch.setattr(sys, "path", [str(tmp_path / "a")] * first_is_on_the_path + sys.path)
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "twin_steps.py").write_text("from twin_names import NAME\n")
        (folder / "twin_names.py").write_text(f"NAME = {name!r}\n")
        (folder / "task.yaml").write_text("training: {sampler: twin_steps:NAME}\n")
    monkeypatch.chdir(tmp_path / "a")
    try:
        for name in "abba":
            task = read_task(tmp_path / name / "task.yaml")
            with bundle_code([task.settings], task.folder).installed():
                assert user_code.load(task.settings.training.sampler, "training.sampler") == name
    finally:
        for module in "twin_steps", "twin_names":
            sys.modules.pop(module, None)
