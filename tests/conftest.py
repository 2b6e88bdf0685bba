import os

import pytest
from hypothesis import settings
from servers import Server

from tilerank.client import policy, report, session

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TILERANK")]:
        monkeypatch.delenv(name)
    report.warn_once.cache_clear()
    session._ranker.cache_clear()


@pytest.fixture
def triton_wins(monkeypatch):
    monkeypatch.setattr(policy, "advantage", lambda triton_ms, cublas_ms, _: 100 * cublas_ms / triton_ms)


@pytest.fixture
def nothing_goes_wrong_unseen(caplog):
    """The plugin survives its own errors with a warning, which would let a test pass."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if ", after " in record.getMessage()]


@pytest.fixture
def start_server():
    """Starts real server processes on loopback, and ends them after the test."""
    started = []

    def start(*arguments, **options):
        started.append(Server(*arguments, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def server():
    running = Server()
    yield running
    running.kill()
