"""A wheel of this very installation, for workers on other machines."""

import base64
import hashlib
import importlib
import importlib.metadata
import os
import pathlib
import re
import zipfile

from fedbeam.core import user_code
from fedbeam.core.processes import users_modules


def build_wheel(folder: str) -> str:
    """Works alike from a checkout and from an installed wheel, and downloads nothing.

    It pins each library to this machine's version, since results are the same only for one set
    of versions. It also holds the user's modules that were loaded from beside the task file.
    """
    version = importlib.metadata.version("fedbeam")
    info = f"fedbeam-{version}.dist-info"
    names = [
        re.split(r"[^\w.-]", requirement)[0]
        for requirement in importlib.metadata.requires("fedbeam") or []
        if "extra ==" not in requirement
    ]
    pins = "".join(f"Requires-Dist: {n}=={importlib.metadata.version(n)}\n" for n in names)
    entries = {name: path.read_bytes() for name, path in (_own_files() | _users_files()).items()}
    entries[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: fedbeam\nVersion: {version}\n{pins}".encode()
    )
    entries[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    path = f"{folder}/fedbeam-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        record = f"{info}/RECORD,,\n"
        for name, content in entries.items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            record += f"{name},sha256={digest.decode()},{len(content)}\n"
        wheel.writestr(f"{info}/RECORD", record)
    return path


def _own_files() -> dict[str, pathlib.Path]:
    root = pathlib.Path(importlib.import_module("fedbeam").__path__[0])
    return {
        f"fedbeam/{path.relative_to(root)}": path
        for top, _, names in os.walk(root, followlinks=True)
        for path in (pathlib.Path(top, name) for name in names)
        if "__pycache__" not in path.parts
    }


def _users_files() -> dict[str, pathlib.Path]:
    found = {}
    for name, module in users_modules.loaded().items():
        stem, source = name.replace(".", "/"), users_modules.source_file(module)
        for entry in f"{stem}.py", f"{stem}/__init__.py":
            if source in (f"{folder}/{entry}" for folder in user_code.folders):
                found[entry] = pathlib.Path(source)
    return found
