"""The NCCL communicator's streams, events and calls, on ranks with simulated GPUs."""

import os
import re
import sys

import numpy as np
import pytest
from gpu.simulation import host_waits, launches, named, recording, run_function
from gpu.simulator.run import environment
from gpu.training import Trainer
from support import jobs

from singa import autograd, device, dist, tensor
from singa.dist.transport import exchanges, nccl
from singa.errors import DeviceError, DistributedError

COMPUTE = 0
ORDERING = "cuEventRecord", "cuStreamWaitEvent", "ncclAllReduce", "cuLaunchKernel"


def own_gpu(sgd):
    dev = device.create_cuda_gpu_on(sgd.local_rank)
    sgd.communicator.transport_name(dev)
    return dev


def sum_and_use(sgd):
    x = tensor.Tensor((5,), own_gpu(sgd))
    with recording() as calls:
        x.set_value(10**sgd.global_rank)
        sgd.all_reduce(x.data)
        y = x.clone()
    return calls, tensor.to_numpy(y)


def test_events_order_an_exchange_between_its_producer_and_its_consumer(tmp_path):
    for calls, total in run_function(tmp_path, sum_and_use, ranks=3):
        fill, ready, hold, exchange, done, resume, copy = (c for c in calls if c.name in ORDERING)
        own = exchange.stream
        assert own != COMPUTE
        assert (fill.kernel, exchange.name, exchange.count) == ("fill", "ncclAllReduce", 5)
        assert (ready.name, ready.stream) == ("cuEventRecord", COMPUTE)
        assert (hold.name, hold.stream, hold.event) == ("cuStreamWaitEvent", own, ready.event)
        assert (done.name, done.stream) == ("cuEventRecord", own)
        assert (resume.name, resume.stream) == ("cuStreamWaitEvent", COMPUTE)
        assert resume.event == done.event
        assert copy.name == "cuLaunchKernel"
        assert host_waits(calls) == []
        assert total.tolist() == [111] * 5


def sum_what_a_deferred_result_reads(sgd):
    gpu = own_gpu(sgd)
    bias = tensor.ones((4,), gpu)
    y = autograd.add_bias(tensor.ones((2, 4), gpu), bias)
    with recording() as calls:
        sgd.all_reduce(bias.data)
    return [each.name for each in calls if each.name in ORDERING], tensor.to_numpy(y)


def test_an_exchange_waits_for_the_deferred_readers_of_its_vector(tmp_path):
    for names, y in run_function(tmp_path, sum_what_a_deferred_result_reads, ranks=2):
        assert names[:3] == ["cuLaunchKernel", "cuEventRecord", "cuStreamWaitEvent"]
        assert (y == 2).all()


def train(sgd):
    trainer = Trainer(own_gpu(sgd), sgd, seed=sgd.global_rank)
    trainer.step()
    with recording() as calls:
        trainer.step()
    return calls, tensor.to_numpy(trainer.stem.W)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return run_function(tmp_path_factory.mktemp("steps"), train, ranks=2)


def test_the_first_exchange_is_queued_before_backward_ends(steps):
    for calls, _ in steps:
        first = calls.index(named(calls, "ncclAllReduce")[0])
        last = max(i for i, call in enumerate(calls) if call.name == "cudnnBackendExecute")
        assert first < last
        assert all(call.stream != COMPUTE for call in named(calls[:last], "cuStreamWaitEvent"))


def test_each_bucket_is_updated_by_one_launch_after_its_own_exchange(steps):
    for calls, _ in steps:
        ends = [call.event for call in named(calls, "cuEventRecord") if call.stream != COMPUTE]
        order = [
            call.event if call.name == "cuStreamWaitEvent" else "sgd"
            for call in calls
            if launches([call]) == ["sgd"]
            or (call.name == "cuStreamWaitEvent" and call.stream == COMPUTE)
        ]
        assert 1 < len(ends) == len(named(calls, "ncclAllReduce")) < 8  # Of 8 parameters.
        assert order == [each for end in ends for each in (end, "sgd")]


def test_a_step_does_not_make_the_host_wait(steps):
    assert [host_waits(calls) for calls, _ in steps] == [[], []]


def test_ranks_end_as_they_do_on_the_cpu(steps, tmp_path):
    on_cpu = run_function(tmp_path, train, ranks=2, SINGA_DEVICE="cpu")
    np.testing.assert_array_equal(steps[0][1], steps[1][1])
    np.testing.assert_allclose(steps[0][1], on_cpu[0][1], rtol=1e-4, atol=1e-6)


def drop_a_buffer(sgd):
    dev = own_gpu(sgd)
    with recording() as early:
        sgd.all_reduce(tensor.ones((5,), dev).data)
        sgd.all_reduce(tensor.ones((6,), dev).data)
    with recording() as late:
        sgd.wait()
        sgd.all_reduce(tensor.ones((7,), dev).data)
    return early, late


def test_a_buffer_is_held_until_its_exchange_is_over(tmp_path):
    for early, late in run_function(tmp_path, drop_a_buffer, ranks=2):
        buffers = {call.address for call in named(early, "ncclAllReduce")}
        assert len(buffers) == 2
        assert not buffers & {call.address for call in named(early, "free")}
        assert buffers <= {call.address for call in named(late, "free")}


def sum_each_type(sgd):
    dev, kinds = own_gpu(sgd), (np.float32, np.float16, np.int32)
    values = [tensor.from_numpy(np.array([sgd.global_rank + 1, -3], kind), dev) for kind in kinds]
    sgd.fused_all_reduce(values)
    return [tensor.to_numpy(value).tolist() for value in values]


def test_each_type_is_summed_as_itself(tmp_path):
    assert run_function(tmp_path, sum_each_type, ranks=2) == [[[3, -6]] * 3] * 2


def sum_on(sgd, gpu):
    try:
        x = tensor.ones((1,), device.create_cuda_gpu_on(gpu))
        sgd.all_reduce(x.data)
        return x.device.id(), tensor.to_numpy(x).item(), os.environ.get("NCCL_HOSTID")
    except (DeviceError, DistributedError) as error:
        return str(error)


def sum_on_own_gpu(sgd):
    return sum_on(sgd, sgd.local_rank)


def sum_on_first_gpu(sgd):
    return sum_on(sgd, 0)


def test_more_ranks_than_gpus_is_an_error_with_both_counts(tmp_path):
    *others, last = run_function(tmp_path, sum_on_own_gpu, ranks=3, CUDA_VISIBLE_DEVICES="0,1")
    assert "2 GPUs for 3 ranks" in last
    assert "SINGA_SHARE_GPU=1" in last
    assert all("rank 2 exited" in message for message in others)


def test_ranks_do_not_share_a_gpu_unasked(tmp_path):
    for message in run_function(tmp_path, sum_on_first_gpu, ranks=2):
        assert "ranks 0, 1 are not on GPUs of their own" in message


def test_ranks_that_may_share_wrap_around_and_pass_for_separate_hosts(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "0,1", "SINGA_SHARE_GPU": "1"}
    gpus, sums, hosts = zip(*run_function(tmp_path, sum_on_own_gpu, 3, **variables), strict=True)
    assert (gpus, sums) == ((0, 1, 0), (3, 3, 3))
    assert len(set(hosts)) == 3


def test_ranks_with_their_own_gpus_stay_on_one_host(tmp_path):
    results = run_function(tmp_path, sum_on_own_gpu, ranks=2, SINGA_SHARE_GPU="1")
    assert results == [(0, 2, None), (1, 2, None)]


def chosen_algorithm(sgd):
    sum_on_own_gpu(sgd)
    return os.environ.get("NCCL_ALGO")


def test_a_deterministic_job_fixes_the_algorithm(tmp_path):
    assert run_function(tmp_path, chosen_algorithm, 2, SINGA_DETERMINISTIC="1") == ["Ring"] * 2


def benchmark_steps():
    sys.path.insert(0, "benchmarks")
    from workloads import WORKLOADS, ours

    results = {}
    for mode in "eager", "graph", "nccl":
        contender = ours.Contender(WORKLOADS["mnist"]._replace(batch=1), "cuda", mode, "fp32")
        with recording() as calls:
            losses = [contender.number(contender.step()) for _ in range(4)]
        results[mode] = losses, bool(named(calls, "ncclAllReduce"))
    return results


def test_the_step_benchmark_does_the_same_work_in_each_mode(tmp_path):
    results = run_function(tmp_path, benchmark_steps)
    losses, _ = results["eager"]
    assert results == {"eager": (losses, False), "graph": (losses, False), "nccl": (losses, True)}


def lose_a_rank(sgd):
    """Rank 1 agrees to an exchange, and then fails instead of starting it."""
    x, job = tensor.ones((5,), own_gpu(sgd)), sgd.communicator.job
    agreement = job.group.propose("an exchange")
    if sgd.global_rank == 1:
        agreement.values()
        return job.group.abandon("rank 1 has failed")
    sgd.communicator.collectives.start(exchanges.dense, [x.data], agreement).wait()
    with recording() as calls, pytest.raises(DistributedError) as error:
        tensor.to_numpy(x)
    return calls, str(error.value)


def test_the_host_does_not_block_behind_an_exchange_that_lacks_a_rank(tmp_path):
    (calls, message), _ = run_function(tmp_path, lose_a_rank, ranks=2)
    assert message == "rank 1 has failed"
    assert host_waits(calls) == []
    assert len(named(calls, "ncclCommAbort")) == 1


def compress(sgd):
    dev, recordings = own_gpu(sgd), {}
    for mode, exchange in {
        "half": sgd.all_reduce_half,
        "top": lambda x: sgd.sparsification(x, None, 0.1, True),
        "threshold": lambda x: sgd.sparsification(x, None, 95, False),
    }.items():
        x = tensor.from_numpy(np.arange(100.0), dev)
        with recording() as recordings[mode]:
            exchange(x)
        sgd.wait()
    return recordings


def test_compression_runs_beside_the_computation_and_only_a_threshold_makes_the_host_wait(tmp_path):
    for recordings in run_function(tmp_path, compress, ranks=2):
        for mode, calls in recordings.items():
            streams = {call.stream for call in named(calls, "cuLaunchKernel")}
            assert len(streams) == 1
            assert COMPUTE not in streams
            assert bool(host_waits(calls)) == (mode == "threshold")
            assert all(call.stream != COMPUTE for call in host_waits(calls))


def sum_without_nccl_on_rank_1(sgd):
    def absent(name):
        raise DeviceError("cannot find NVIDIA's nccl library")

    if sgd.global_rank == 1:
        nccl.library_path = absent
    return sum_on_own_gpu(sgd)


def test_every_rank_reports_that_one_cannot_load_nccl(tmp_path):
    cause = "rank 1 cannot start NCCL: cannot find NVIDIA's nccl library"
    assert run_function(tmp_path, sum_without_nccl_on_rank_1, ranks=3) == [cause] * 3


def test_an_unknown_status_reaches_the_ranks_that_are_stuck_in_nccl(tmp_path):
    code = """if True:
        import singa
        sgd = singa.opt.DistOpt()
        try:
            sgd.all_reduce(singa.tensor.ones((1,), singa.device.create_cuda_gpu_on(sgd.local_rank)))
        except singa.errors.DistributedError as error:
            print(f"rank {sgd.global_rank}: {error}", flush=True)
    """
    command = *jobs.mpiexec(2), sys.executable, "-c", code
    status, output = jobs.run(command, **environment(tmp_path), SIMULATOR_FAILING_RANK="1")
    assert status != 0
    for rank in 0, 1:
        assert re.search(f"rank {rank}: rank 1 cannot start NCCL: .*status 99", output), output


def sum_on_two_hosts(sgd):
    x = tensor.Tensor((5,), own_gpu(sgd))
    sgd.communicator.job.local_ranks = [[0, 2], [1]][sgd.global_rank % 2]
    x.set_value(10**sgd.global_rank)
    with recording() as calls:
        dist.all_reduce_local(x)
        within = x.clone()
        dist.all_reduce(x)
    streams = {each.stream for each in named(calls, "ncclAllReduce")}
    return tensor.to_numpy(within)[0], tensor.to_numpy(x)[0], len(streams)


def test_each_host_has_a_communicator_on_the_same_stream(tmp_path):
    found = run_function(tmp_path, sum_on_two_hosts, ranks=3)
    assert found == [(101, 212, 1), (10, 212, 1), (101, 212, 1)]
    endings = sorted(each.name for each in tmp_path.glob("nccl-*/*.*"))
    assert endings == [f"{rank}.destroyed" for rank in (0, 0, 0, 1, 1, 2)]
