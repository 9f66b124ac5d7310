"""How threads share out a rank's rounds and exchanges, and how they nap."""

import sys
import threading
import time
from types import SimpleNamespace

from singa.dist.control.channel import Alone
from singa.dist.control.group import Group
from singa.dist.control.turns import Turns
from singa.dist.control.waiting import Bell


def started(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def test_a_nap_ends_though_its_thread_resumes_after_the_timeout():
    """Woken for a ring that another has taken, `SimpleQueue.get` would then block for good."""
    bell, interval = Bell(), sys.getswitchinterval()
    bell.nap(0)
    sys.setswitchinterval(10)  # This thread keeps the GIL from the moment that the other naps.
    try:
        napping, until = started(bell.nap, 0.05), time.monotonic() + 0.1
        bell.ring()
        bell.nap(0)
        while time.monotonic() < until:
            pass
    finally:
        sys.setswitchinterval(interval)
    napping.join(10)
    assert not napping.is_alive()


def test_each_piece_runs_once_and_no_thread_waits_for_a_later_one():
    def run(piece):
        ran.append(piece.number)
        piece.began.set()
        assert piece.may_end.wait(20)

    ran, turns = [], Turns(run, Group(Alone()))
    first, second = (
        SimpleNamespace(number=number, began=threading.Event(), may_end=threading.Event())
        for number in (1, 2)
    )
    turns.add(first), turns.add(second)
    needs_both = started(turns.finish, 2)
    assert first.began.wait(20)
    needs_first = started(turns.finish, 1)
    first.may_end.set()
    needs_first.join(10)
    assert (needs_first.is_alive(), needs_both.is_alive()) == (False, True)
    second.may_end.set()
    needs_both.join(20)
    assert (ran, turns.done, turns.undone) == ([1, 2], 2, {})
