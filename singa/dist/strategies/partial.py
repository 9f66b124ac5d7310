"""Each rank applies its own gradients, and the buckets take turns to have their values averaged."""

from collections.abc import Sequence

from singa import dist, state


class Partial(dist.Strategy):
    joinable, keeps_ranks_alike, alignment = True, False, dist.Dense.alignment

    def __init__(self) -> None:
        self.steps = 0

    def declare_state(self) -> dict[str, state.Kind]:
        return {"steps": state.Shared()}

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        return f"backward_and_partial_update (bucket {self._turn(buckets)})"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        if bucket.index == self._turn(step.buckets) and not step.all_at_once:
            step.update([bucket], scale=1)
            _send_parameters(bucket)

    def finish(self, step: dist.Step) -> None:
        turn = self._turn(step.buckets)
        averaged = [each for each in step.buckets if each.index == turn]
        step.update([each for each in step.buckets if each not in step.updated], scale=1)
        for bucket in averaged if step.all_at_once else ():
            _send_parameters(bucket)
        for bucket in averaged:
            bucket.gradient /= step.ranks
            for parameter, mean in bucket.pairs:
                parameter.copy_data(mean)
        self.steps += 1

    def _turn(self, buckets: Sequence[dist.Bucket]) -> int:
        return self.steps % (buckets[-1].index + 1) if buckets else 0


def _send_parameters(bucket: dist.Bucket) -> None:
    for parameter, gradient in bucket.pairs:  # The gradients are spent, so their room is free.
        gradient.copy_data(parameter)
    dist.all_reduce(bucket.gradient)
