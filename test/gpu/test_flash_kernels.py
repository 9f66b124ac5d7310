"""The real cuDNN, with no GPU, compiles the same kernels for our graphs of attention as for those
of NVIDIA's own front end. SINGA_TEST_CUDNN=1 compares every case that a real GPU would run."""

import importlib.util
import os
import sys

import numpy as np
from gpu import null
from gpu.test_flash_attention import CASES, Case
from gpu.test_vendor_libraries import path_of
from support.devices import missing

from singa import device
from singa._core.operands import published
from singa._core.tensor import empty, kBFloat16, kFloat16, kFloat32
from singa.backend import heads
from singa.backend.cuda import flash
from singa.backend.settings import Attending, Key


def build_with_front_end(problem, gradients):
    import cudnn
    import null_gpu

    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.HALF if problem.dtype == kFloat16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        sm_version=90,
        device_property=cudnn.create_device_properties(null_gpu.DEVICE_PROPERTIES),
    )
    inputs = [graph.tensor(*each) for each in (problem.q, problem.k, problem.v)]
    settings = {"attn_scale": problem.scale, "use_causal_mask": problem.causal}
    if problem.mask:
        settings["bias"] = graph.tensor(*problem.mask)
    if problem.dropout:
        words = (graph.tensor([1] * 4, [1] * 4, types.INT64) for _ in range(2))
        settings["dropout"] = problem.dropout, *words
    if gradients:
        batch, count, length, _ = problem.q.dims
        layout = (batch, count, length, 1), (count * length, length, 1, 1)
        y, dy = (graph.tensor(*problem.y) for _ in range(2))
        statistics = graph.tensor(*layout, types.FLOAT)
        results = graph.sdpa_backward(*inputs, y, dy, statistics, **settings)
    else:
        *results, statistics = graph.sdpa(*inputs, generate_stats=True, **settings)
        statistics.set_output(True).set_data_type(types.FLOAT)
    for result, (dims, strides) in zip(results, gradients or [problem.y], strict=True):
        result.set_output(True).set_dim(dims).set_stride(strides)
    graph.build([cudnn.heur_mode.A])


def graphs_for(gpu, case, dtype, dropout):
    """The arguments of `flash._graph` for both passes."""
    sizes = (
        (case.batch, case.heads, case.queries, case.width),
        (case.batch, case.key_heads, case.keys, case.width),
        (case.batch, case.key_heads, case.keys, case.value_width),
    )
    inputs = [published(empty(gpu, dims, dtype)) for dims in sizes]
    if case.split and dtype == kBFloat16:
        *starts, total = np.cumsum([0] + [dims[1] * dims[3] for dims in sizes]).tolist()
        matrix = published(empty(gpu, (case.batch * case.keys, total), dtype))
        inputs = [heads.at(matrix, *each) for each in zip(starts, sizes, strict=True)]
    mask = case.mask and empty(gpu, case.mask, kFloat32)
    how = Attending(case.causal, 0.125, dropout, Key(0) if dropout else None)
    problem = flash._Call(gpu, *inputs, mask, how).problem
    return (problem, ()), (problem, flash._gradients(*inputs))


def compare():
    """For each graph, its kernels' names and whether they agree."""
    import null_gpu

    sys.modules["torch"] = None  # The front end would take seconds to import it.
    gpu, verdicts = device.create_cuda_gpu().backend, []
    for each in chosen():
        for graph in graphs_for(gpu, *each):
            with null_gpu.cudnns_kernels() as found:
                assert flash._graph(gpu, *graph), graph
            with null_gpu.cudnns_kernels() as expected:
                build_with_front_end(*graph)
            verdicts.append((" ".join(found), found == expected))
    return verdicts


def chosen():
    if os.environ.get("SINGA_TEST_CUDNN") != "1":
        return [(Case(2, 4, 2, 64, 64, 64, 64, True, (2, 1, 1, 64), True), kBFloat16, 0.1)]
    settings = (kBFloat16, 0), (kFloat16, 0.1)
    return [(case.values[0], *each) for case in CASES for each in settings]


def test_our_graphs_get_the_kernels_of_nvidias(tmp_path):
    if not importlib.util.find_spec("cudnn"):
        missing("nvidia-cudnn-frontend")
    verdicts = null.run_function(tmp_path, compare, NULL_DRIVER_CUDNN=path_of("cudnn"))
    assert len(verdicts) == 2 * len(chosen())
    for number, (names, agree) in enumerate(verdicts):
        assert ["flash_fprop", "flash_bprop"][number % 2] in names
        assert agree, chosen()[number // 2]
