import os

import pytest
from hypothesis import settings
from servers import Server

from tilerank.client import report, session

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TILERANK")]:
        monkeypatch.delenv(name)
    report.warn_once.cache_clear()
    session._ranker.cache_clear()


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
