from itertools import count

import pytest

from singa.dist.control.waiting import Deadline


def test_a_warning_that_named_no_rank_is_repeated_once_it_can(monkeypatch):
    monkeypatch.setenv("SINGA_TIMEOUT", "10")
    monkeypatch.setattr(
        "singa.dist.control.waiting.time", type("Clock", (), {"monotonic": count().__next__})
    )
    deadline = Deadline(0, "a sum")
    with pytest.warns(RuntimeWarning) as caught:
        for awaited in (), (), {2}, {2}, ():
            deadline.check(awaited)
    assert [str(each.message) for each in caught] == [
        "rank 0 has waited 1.0 s for the other ranks in a sum",
        "rank 0 has waited 3.0 s for rank 2 in a sum",
    ]
