"""The targets for a GPU, and their figures from the runs of step.py."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Target(NamedTuple):
    workload: str
    task: str
    ours: str
    against: str
    most: float
    of_memory: bool = False


TARGETS = (
    Target("ResNet-50, batch 32, TF32", "step-resnet50", "singa eager", "torch graph", 0.85),
    Target("ResNet-50, batch 32, TF32", "step-resnet50", "singa graph", "torch compile", 0.92),
    Target("ResNet-50, batch 32, bfloat16", "step-bf16-32", "singa graph", "torch compile", 0.85),
    Target("ResNet-50, batch 256, bfloat16", "step-bf16-256", "singa graph", "torch compile", 0.92),
    Target("MNIST CNN, batch 64", "step-mnist", "singa graph", "torch graph", 0.80),
    Target("MNIST CNN, batch 64", "step-mnist", "singa eager", "torch graph", 2.0),
    Target(
        "ResNet-50, peak allocated memory", "step-resnet50", "singa eager", "torch tuned", 1.0, True
    ),
    Target("DistOpt with NCCL on one rank", "step-resnet50", "singa nccl", "singa graph", 1.03),
    Target("GPT-2 124M, batch 8, bfloat16", "step-gpt2", "singa graph", "torch compile", 1.0),
)
HEADINGS = "Workload", "Ours", "Against", "Ratio", "Target", "Result"


def rows(results: Mapping[str, Any], stand_in: str | None) -> Iterator[tuple[str, ...]]:
    for target in TARGETS:
        result = results.get(target.task, {"status": "not run", "figures": None})
        names, contenders = (target.ours, target.against), result["figures"]
        if stand_in:
            gap = f"this is {stand_in}"
        elif not contenders:
            gap = f"{target.task}: {result['status']}"
        else:
            gap = ", ".join(f"{name} failed" for name in names if contenders[name]["problem"])
        if gap:
            yield target.workload, *names, "", f"≤ {target.most:.2f}", f"Not measured ({gap})"
            continue
        ours, theirs = (
            each["peak_bytes"] / 2**20 if target.of_memory else statistics.median(each["rounds"])
            for each in map(contenders.get, names)
        )
        spelt = "{}: {:,.0f} MiB" if target.of_memory else "{}: {:.3f} ms"
        yield (
            target.workload,
            spelt.format(target.ours, ours),
            spelt.format(target.against, theirs),
            f"{ours / theirs:.3f}",
            f"≤ {target.most:.2f}",
            "Met" if ours / theirs <= target.most else "**Missed**",
        )
