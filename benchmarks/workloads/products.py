"""The matrix products of a step of the GPT's linear layers, and nothing else."""

from singa import device, tensor
from workloads import Workload


class Contender:
    def __init__(self, work: Workload, device_name: str, mode: str, precision: str) -> None:
        assert work.gpt is not None
        device.set_precision(precision)
        self._dev = (
            device.create_cuda_gpu() if device_name == "cuda" else device.create_cpu_device()
        )
        rows, width = work.batch * work.gpt.length, work.gpt.width
        block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self._layers = block * work.gpt.layers + [(width, work.gpt.vocabulary)]
        self._factors = {
            (inputs, outputs): [
                tensor.random(shape, self._dev).data
                for shape in ((rows, inputs), (inputs, outputs), (rows, outputs))
            ]
            for inputs, outputs in set(self._layers)
        }

    def step(self) -> None:
        for sizes in self._layers:
            x, w, dy = self._factors[sizes]
            for left, right in (x, w), (dy, w.permuted()), (x.permuted(), dy):
                self._dev.backend.matmul(left, right)

    steady_step = step

    def number(self, loss: None) -> float:
        return 0.0

    def synchronize(self) -> None:
        self._dev.Sync()
