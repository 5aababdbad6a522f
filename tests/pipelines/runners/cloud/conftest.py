import socket
import subprocess
import sys
import time
import uuid

import pytest


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"start -H 127.0.0.1 --port {port} --in-memory --quiet".split()
    folder = tmp_path_factory.mktemp("emulator")
    with subprocess.Popen(
        [sys.executable, "-m", "gcp_storage_emulator", *command], cwd=folder
    ) as server:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def bucket(emulator, monkeypatch):
    """A new bucket's gs:// path."""
    from google.cloud.storage import Client

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator)
    return "gs://" + Client(project="test").create_bucket(uuid.uuid4().hex).name
