"""The helper that resumes, saves in the background, and saves on signals."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
from support import jobs
from support.ranks import Ranks, worlds
from support.resumable import contents, fresh, train

from singa import checkpoint, datasets, layer, opt, state, tensor
from singa.checkpoint import file
from singa.errors import ArgumentError, DataError, DivergenceError


def test_it_saves_every_so_many_steps_and_keeps_the_last_few(tmp_path):
    dense, path, count = layer.Linear(2, 2), tmp_path / "new/c", 0
    with checkpoint.Checkpointer(path, dense, None, steps=2, keep=3, count=lambda: count) as saver:
        assert saver.resumed is None
        for count in range(1, 10):
            dense.W.set_value(count)
            saver.step()
    saved = {}
    for name in os.listdir(path.parent):
        saved[name] = checkpoint.load(path.parent / name, dense, None)["count"], dense.W.l1()
    assert saved == {"c": (8, 8), "c.1": (6, 6), "c.2": (4, 4)}
    with checkpoint.Checkpointer(path, dense, None) as saver:
        assert saver.resumed == {"count": 8}


@worlds(1, 2, transports=["shm"])
@pytest.mark.parametrize("wait", [True, False])
def test_a_model_that_has_diverged_does_not_replace_the_checkpoint(ranks, wait, tmp_path):
    def diverge(rank):
        dense, sgd = layer.Linear(2, 2), rank.optimizer()
        dense.W.set_value(1)
        with checkpoint.Checkpointer(tmp_path / "c", dense, sgd, keep=1) as saver:
            saver.save()
            if rank.index == sgd.world_size - 1:
                dense.W.copy_from_numpy(np.float32([[1, np.nan], [3, 4]]))
            with pytest.raises(DivergenceError, match="W has NaN"):
                saver.save(wait), saver.wait()
        checkpoint.load(tmp_path / "c", dense, sgd)
        return dense.W.l1()

    assert set(ranks(diverge)) == {1}


def test_mistakes_that_would_show_only_after_a_pre_emption_show_at_once(tmp_path):
    dense, handler = layer.Linear(2), signal.getsignal(signal.SIGTERM)
    for name in "step", "every", "second", "save_steps":
        with pytest.raises(ArgumentError, match=f"{name} would never save"):
            checkpoint.Checkpointer(tmp_path / "c", dense, None, **{name: 5})
    checkpoint.Checkpointer(tmp_path / "c", dense, None)  # As a notebook's cell may leave one.
    with checkpoint.Checkpointer(tmp_path / "c", dense, None) as saver:
        with pytest.raises(ArgumentError, match="still open"):
            checkpoint.Checkpointer(tmp_path / "other", dense, None)
        dense(tensor.ones((1, 3)))
        with pytest.warns(RuntimeWarning, match="W did not exist when it began"):
            saver.step()
    assert signal.getsignal(signal.SIGTERM) is handler


def test_training_goes_on_while_the_disk_is_busy(tmp_path, monkeypatch):
    dense, free, write = layer.Linear(2, 2), threading.Event(), file.write
    monkeypatch.setattr(file, "write", lambda *args: (free.wait(60), write(*args)))
    dense.W.set_value(1)
    with checkpoint.Checkpointer(tmp_path / "c", dense, None, seconds=1e-9) as saver:
        saver.step(), saver.step()
        dense.W.set_value(2)
        for _ in range(20):
            saver.step()
            time.sleep(0.001)
        assert not os.listdir(tmp_path)
        free.set()
        while not (tmp_path / "c").exists():
            saver.step()
        checkpoint.load(tmp_path / "c", dense, None)
    assert dense.W.l1() == 1


@pytest.mark.parametrize("make", [opt.SGD, opt.DistOpt])
def test_one_ranks_save_in_the_background_needs_no_further_call(tmp_path, make):
    dense = layer.Linear(2, 2)
    saver = checkpoint.Checkpointer(tmp_path / "c", dense, make(), steps=1, epoch=4)
    with pytest.raises(KeyboardInterrupt), saver:
        saver.step()
        raise KeyboardInterrupt
    assert checkpoint.load(tmp_path / "c", dense, None) == {"epoch": 4}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_outlives_sigusr1_and_can_be_terminated(tmp_path):
    forking = multiprocessing.get_context("fork")
    started = forking.Event()

    def work():
        signal.raise_signal(signal.SIGUSR1)
        started.set()
        for _ in range(300):
            time.sleep(0.1)

    with checkpoint.Checkpointer(tmp_path / "c", layer.Linear(2, 2), None):
        worker = forking.Process(target=work)
        worker.start()
        started.wait(60)
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


class Counting(layer.Linear):
    calls = 0

    def declare_state(self):
        return {"calls": state.Shared()}


def test_an_extra_that_cannot_be_saved_is_refused_at_the_start(tmp_path):
    for value in tmp_path, layer.Linear(2, 2), Counting(2, 2):
        with pytest.raises(ArgumentError, match=rf"'other'\] is a {type(value).__name__}"):
            checkpoint.Checkpointer(tmp_path / "c", layer.Linear(2, 2), None, other=value)


def test_a_layer_beside_the_model_is_not_saved_without_its_parameters(tmp_path):
    class Average:
        network = Counting(2, 2)

        def declare_state(self):
            return {"network": state.Shared()}

    for value in Average.network, Average():
        with pytest.raises(ArgumentError, match="Counting, which cannot be saved"):
            checkpoint.save(tmp_path / "c", layer.Linear(2, 2), None, other=value)


def test_a_failed_save_in_the_background_is_raised(tmp_path):
    saver = checkpoint.Checkpointer(tmp_path / "gone/c", layer.Linear(2, 2), None, steps=1)
    (tmp_path / "gone").rmdir()
    with pytest.raises(OSError, match="No such file"), saver:
        saver.step()


def test_a_signal_after_the_last_step_is_not_lost(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    saver = checkpoint.Checkpointer(tmp_path / "c", layer.Linear(2, 2), None)
    with pytest.raises(checkpoint.Stopped, match="143"), saver:
        signal.raise_signal(signal.SIGTERM)
    assert (os.listdir(tmp_path), signal.getsignal(signal.SIGTERM)) == (["c"], before)


def test_a_late_sigterm_does_not_kill_a_process_that_is_leaving(tmp_path):
    program = f"""if True:
        import atexit, signal
        from singa import checkpoint, layer
        atexit.register(signal.raise_signal, signal.SIGTERM)
        with checkpoint.Checkpointer({str(tmp_path / "c")!r}, layer.Linear(2, 2), None):
            signal.raise_signal(signal.SIGTERM)
    """
    assert jobs.python(program) == (143, "")


def test_bad_arguments_and_a_damaged_file(tmp_path):
    for options in {"steps": 0}, {"seconds": 0}, {"seconds": "1"}, {"keep": 0}:
        with pytest.raises(ArgumentError, match=next(iter(options))):
            checkpoint.Checkpointer(None, [], None, **options)
    (tmp_path / "c").write_text("notes")
    with pytest.raises(DataError, match="damaged"):
        checkpoint.Checkpointer(tmp_path / "c", layer.Linear(2, 2), None)


def run(path, signals):
    """Two epochs. `signals` has what the last rank gets after some steps."""

    def work(rank):
        model, sgd = fresh(rank.device, 0, rank.index), rank.optimizer(opt.Adam(0.01))
        loader, seen = datasets.DataLoader(range(29), 2, train=True, collate=list), []
        try:
            with checkpoint.Checkpointer(path, model, sgd, steps=3, loader=loader) as saver:
                while loader.epoch < 2:
                    for batch in loader:
                        seen += [(loader.epoch, each) for each in batch]
                        train(model, sgd, rank.device, 1, "top")
                        if sgd.iter in signals and rank.index == sgd.world_size - 1:
                            signal.raise_signal(signals[sgd.iter])
                        saver.step()
        except checkpoint.Stopped:
            return seen, sgd.iter
        return seen, contents(model).tobytes()

    return work


@worlds(2, transports=["shm", "mpi"])
def test_a_signal_to_one_rank_stops_all_at_one_step(ranks, tmp_path):
    whole = ranks(run(tmp_path / "whole", {}))
    first = ranks(run(tmp_path / "c", {1: signal.SIGUSR1, 6: signal.SIGTERM}))
    assert [step for _, step in first] == [7, 7]
    second = ranks(run(tmp_path / "c", {}))
    assert [(a + b, end) for (a, _), (b, end) in zip(first, second, strict=True)] == whole


@worlds(2, transports=["shm"])
def test_each_sample_is_seen_once_on_two_ranks_then_three_then_two(ranks, tmp_path):
    parts, three = ranks(run(tmp_path / "c", {2: signal.SIGTERM})), Ranks("shm", 3)
    try:
        parts += three(run(tmp_path / "c", {7: signal.SIGTERM}))
    finally:
        three.close()
    parts += ranks(run(tmp_path / "c", {}))
    assert sorted(each for seen, _ in parts for each in seen) == [*np.ndindex(2, 29)]


@worlds(2, transports=["shm"])
def test_it_waits_for_accumulated_batches_and_refuses_join(ranks, tmp_path):
    def work(rank):
        model, sgd = fresh(rank.device, 0, rank.index), rank.optimizer(opt.SGD())
        with checkpoint.Checkpointer(tmp_path / "c", model, sgd, steps=1, at=lambda: n) as saver:
            for n in range(3):
                with sgd.accumulate(n != 1, weight=1):
                    train(model, sgd, rank.device, 1)
                    saver.step()
        train_more = checkpoint.Checkpointer(tmp_path / "c", model, sgd)
        with train_more, sgd.join(), pytest.raises(ArgumentError, match=r"within join\(\)"):
            train_more.step()
        return train_more.resumed

    assert ranks(work) == [{"at": 1}] * 2
