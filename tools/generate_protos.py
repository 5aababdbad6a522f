"""Regenerates the modules in protos/. With --check, only reports those that are stale."""

import argparse
import pathlib
import sys
import tempfile
from importlib import resources

from grpc_tools import protoc

PROTOS = pathlib.Path(__file__).resolve().parent.parent / "protos"


def run_protoc(names: list[str], flags: list[str]) -> None:
    includes = [f"-Ifedbeam/protos={PROTOS}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    if status := protoc.main(
        ["protoc", *includes, *flags, *(f"fedbeam/protos/{n}" for n in names)]
    ):
        sys.exit(status)


def generate(names: list[str]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        run_protoc(names, [f"--python_out={scratch}", f"--pyi_out={scratch}"])
        return {path.name: path.read_bytes() for path in pathlib.Path(scratch).rglob("*_pb2.py*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    fresh = generate(sorted(path.name for path in PROTOS.glob("*.proto")))
    present = {path.name: path.read_bytes() for path in PROTOS.glob("*_pb2.py*")}
    stale = [name for name in fresh if fresh[name] != present.get(name)]
    orphans = sorted(present.keys() - fresh.keys())
    if args.check:
        if stale or orphans:
            sys.exit(f"stale: {', '.join(stale + orphans)}. Run `make protos`.")
        return
    for name in stale:
        (PROTOS / name).write_bytes(fresh[name])
    for name in orphans:
        (PROTOS / name).unlink()


if __name__ == "__main__":
    main()
