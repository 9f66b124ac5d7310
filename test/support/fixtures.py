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
def ranks(request, _running):
    if request.param not in _running or not _running[request.param].alive:
        _running[request.param] = Ranks(*request.param)
    return _running[request.param]


@pytest.fixture
def doomed_ranks(ranks):
    """For a test after which the job is of no more use."""
    yield ranks
    if ranks.alive:
        ranks.close()
