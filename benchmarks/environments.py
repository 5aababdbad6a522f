"""The peers, and a virtual environment for each, since their pins conflict."""

import dataclasses
import os
import pathlib
import shutil
import subprocess
import sys

import measuring

RUNNERS = pathlib.Path(__file__).with_name("simulators")


@dataclasses.dataclass(frozen=True)
class Peer:
    runner: str
    modules: str
    """Imported once before any timing, so that their files are compiled and cached."""
    pins: str
    overrides: str = ""
    """Pins that replace what the packages themselves ask for."""
    runs_width: bool = False


PEERS = {
    "fedjax": Peer(
        "run_fedjax.py",
        "fedjax",
        "fedjax==0.0.17 jax==0.10.2 jaxlib==0.10.2 dm-haiku==0.0.17 optax==0.2.9 numpy==2.4.6",
        runs_width=True,
    ),
    "pfl-torch": Peer(
        "run_pfl.py",
        "torch._dynamo, pfl.algorithm, pfl.model.pytorch",
        "pfl==0.6.0 torch==2.13.0 numpy==2.4.6",
        runs_width=True,
    ),
    "pfl-tf": Peer(
        "run_pfl.py",
        "tensorflow, keras, pfl.algorithm, pfl.model.tensorflow",
        "pfl[tf]==0.6.0 tensorflow==2.22.1 tensorflow-probability==0.25.0 keras==3.16.0 "
        "tf-keras==2.22.0 numpy==2.4.6",
    ),
    "flower": Peer(
        "run_flower.py",
        "tensorflow",
        "flwr[simulation]==1.42.0 ray==2.55.1 tensorflow-cpu==2.22.1 numpy==2.4.6",
    ),
    # The jaxlib that TFF asks for cannot be installed, and no JAX code runs.
    "tff": Peer(
        "run_tff.py",
        "tensorflow_federated",
        "tensorflow-federated==0.87.0 tensorflow==2.14.1 numpy==1.25.2",
        overrides="jax==0.4.18 jaxlib==0.4.18",
    ),
}


def command(name: str, folder: pathlib.Path) -> list[pathlib.Path]:
    """What starts a peer's runner. Its environment is built in `folder` unless it is there."""
    home = folder.absolute() / name
    unfinished = home.with_suffix(".unfinished")
    if unfinished.exists() or not (home / "bin" / "python").exists():
        print(f"Installing {name} in {home}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
        _install(PEERS[name], home)
        unfinished.unlink()
    measuring.measure([home / "bin" / "python", "-c", f"import {PEERS[name].modules}"])
    return [home / "bin" / "python", RUNNERS / PEERS[name].runner]


def _install(peer: Peer, home: pathlib.Path) -> None:
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (uv := shutil.which("uv", path=path)):
        sys.exit("the peers are installed with uv: pip install uv")
    python, pins, overrides = home / "bin" / "python", peer.pins.split(), home / "overrides.txt"
    subprocess.check_call([uv, "venv", "-q", "--allow-existing", "--seed", "--python=3.11", home])
    if torch := [pin for pin in pins if pin.startswith("torch==")]:
        # Through pip, so that a CPU build named in pip's configuration is taken.
        subprocess.check_call([python, "-m", "pip", "install", "-q", *torch])
    install = [uv, "pip", "install", "-q", "--compile-bytecode", "--python", python, *pins]
    if peer.overrides:
        overrides.write_text("\n".join(peer.overrides.split()))
        install += ["--override", overrides]
    subprocess.check_call(install)
