import pytest

from tests.deploy.batch.files import COMPLETIONS, Files, shout
from tests.deploy.clients.stand_in import lockstep, server

__all__ = ["lockstep", "server"]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def batch(server, lockstep, files, monkeypatch):
    """Return a function that runs `files` against the stand-in server."""
    server.routes[COMPLETIONS] = shout
    monkeypatch.setattr("lockstep.deploy.commands.batch.sender.FIRST_WAIT_S", 0.001)
    return lambda *flags: lockstep("batch", *flags, *files.flags, "--url", server.url)
