import os
import sys
import threading
from itertools import islice, product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import jobs

from singa import checkpoint, layer, tensor
from singa.datasets import Loader
from singa.datasets.prefetch import prefetched
from singa.errors import ArgumentError, DataError


def numbered(count, batch_size, *args, **options):
    """Each image's label is its number."""
    images = np.random.default_rng(0).integers(256, size=(count, 1, 3, 3), dtype=np.uint8)
    return Loader((images, np.arange(count)), batch_size, *args, **options)


def labels(batches):
    return [tensor.to_numpy(y).tolist() for _, y in batches]


def pixels(batches):
    return np.array([tensor.to_numpy(x) for x, _ in batches])


def test_ranks_share_the_batches_of_one_larger_rank(dev):
    whole = numbered(29, 6, dev, train=True)
    ranks = [numbered(29, 2, dev, train=True, rank=rank, world_size=3) for rank in range(3)]
    for _ in range(2):
        assert_array_equal(np.concatenate([pixels(each) for each in ranks], 1), pixels(whole))
    assert [len(each) for each in ranks] == [4, 4, 4]


def test_each_epoch_and_seed_has_its_own_shuffle():
    loader = numbered(29, 6, train=True)
    first, second = labels(loader), labels(loader)
    assert len(np.unique(first)) == len(np.unique(second)) == 24
    assert second != first != labels(numbered(29, 6, train=True, seed=1))
    assert loader.epoch == 2
    loader.set_epoch(1)
    assert labels(loader) == second


def test_evaluation_has_every_image_once_and_as_many_batches_on_each_rank():
    for count, size, ranks in product(range(14), (1, 2, 3), (1, 2, 3, 4)):
        loaders = [numbered(count, size, rank=rank, world_size=ranks) for rank in range(ranks)]
        shares = [labels(each) for each in loaders]
        batches = [batch for share in shares for batch in share]
        assert sorted(each for batch in batches for each in batch) == list(range(count))
        assert all(0 < len(batch) <= size for batch in batches)
        assert list(map(len, shares)) == list(map(len, loaders))
        if size > 1 and count >= ranks:
            assert len(set(map(len, shares))) == 1


@pytest.mark.parametrize("stop", [0, 2, 3, 4])
def test_it_resumes_from_a_checkpoint_whatever_was_fetched_ahead(tmp_path, stop):
    unbroken, stopped = (numbered(29, 6, train=True, seed=5, workers=n) for n in (0, 3))
    labels(unbroken), labels(stopped), labels(islice(stopped, stop))
    model = layer.Linear(1, 1)
    checkpoint.save(tmp_path / "c", model, None, loader=stopped.get_states())
    resumed = numbered(29, 6, train=True)
    resumed.set_states(checkpoint.load(tmp_path / "c", model, None)["loader"])
    if stop == len(unbroken):  # The next loop of `stopped` would begin a new epoch too.
        labels(unbroken)
    assert pixels(resumed).tolist() == pixels(unbroken)[stop % len(unbroken) :].tolist()
    assert_array_equal(pixels(resumed), pixels(unbroken))


def test_other_ranks_go_on_with_the_images_that_are_left():
    before = numbered(24, 6, train=True)
    seen = labels(islice(before, 2))
    for rank in range(2):
        after = numbered(24, 2, train=True, rank=rank, world_size=2)
        after.set_states(before.get_states())
        seen += labels(after)
    assert sorted(each for batch in seen for each in batch) == list(range(24))
    grown = numbered(30, 6, train=True)
    grown.set_states(before.get_states())
    assert len(labels(grown)) == 5


def test_a_loop_that_counts_the_batches_itself_gets_whole_epochs():
    counted, plain = numbered(29, 6, train=True), numbered(29, 6, train=True)
    for _ in range(2):
        assert labels(islice(counted, len(counted))) == labels(plain)


def test_bad_arguments():
    with pytest.raises(ArgumentError, match="takes 2 x 3 images, and there are only 5"):
        numbered(5, 3, train=True, world_size=2)
    with pytest.raises(ArgumentError, match=r"world_size for rank 2 must be .* at least 3"):
        numbered(5, 1, rank=2, world_size=2)
    with pytest.raises(ArgumentError, match=r"ImageFolder or \(images, labels\), not 'photos'"):
        Loader("photos", 1)
    with pytest.raises(DataError, match="get_states did not give"):
        numbered(5, 1, train=True).set_states({"epoch": 1})


def workers():
    return [each for each in threading.enumerate() if "singa-batches" in each.name]


def test_workers_stay_near_the_loop_and_end_with_it():
    done = []
    for _ in prefetched(done.append, range(100), 3):
        assert workers()
        break
    assert len(done) <= 4 and not workers()

    results = prefetched(lambda n: 6 // n, [3, 2, 0, 1], 3)
    assert list(islice(results, 2)) == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not workers()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_an_unfinished_loop_holds_up_neither_a_forked_child_nor_the_exit():
    program = """if True:
        import os, time
        from singa.datasets.prefetch import prefetched
        results = prefetched(lambda n: time.sleep(0.02) or n, range(10**6), 2)
        next(results)
        if os.fork():
            os.wait()
        print(next(results), next(results))
    """
    assert jobs.run([sys.executable, "-Wignore", "-c", program]) == (0, "1 2\n1 2\n")
