"""The `ranks` fixture. See `support.ranks.worlds`."""

import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def _running():
    """Jobs outlive their tests: starting is slow, and stale state should show."""
    running = {}
    yield running
    for ranks in running.values():
        if ranks.alive:
            ranks.close()


@pytest.fixture
def world(_running):
    """For a test with jobs of several sizes: `world(transport, size)` is like `ranks`."""

    def running(*key):
        if key not in _running or not _running[key].alive:
            _running[key] = Ranks(*key)
        return _running[key]

    return running


@pytest.fixture
def ranks(request, world):
    return world(*request.param)


@pytest.fixture
def doomed_ranks(ranks):
    """For a test after which the job is of no more use."""
    yield ranks
    if ranks.alive:
        ranks.close()
