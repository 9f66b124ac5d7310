"""The optimizers' updates on the host, in compiled loops."""

from singa._core import updates as loops
from singa._core.tensor import Tensor as Raw
from singa._runtime.cores import threads
from singa.backend.updates import Rule, Update, Updates


class CpuUpdates(Updates):
    steps_float16 = True

    def step_floats(
        self, updates: list[Update], rule: Rule, norm: Raw | None, live: Raw | None
    ) -> None:
        if norm is not None:
            scale = self.clipping_scale(norm, rule.grad_scale, rule.clip_norm)
            rule = rule._replace(grad_scale=scale.read().item())
        loops.step(updates, rule, threads())

    def norm_of_floats(self, tensors: list[Raw], result: Raw) -> None:
        loops.norm(tensors, result, threads())
