"""Fine-tune a pretrained ResNet on a folder of images, alone or across the ranks of mpiexec."""

import argparse
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shared_code  # noqa: F401
from cli import brief_errors, fail
from finetune_flags import STAGES, finetune_flags
from finetune_results import History, check_destinations, write_metrics, write_network
from ranks import Rank
from training import Score, progress

from singa import autograd, checkpoint, datasets, layer, opt, zoo
from singa.datasets import ImageFolder
from singa.datasets.folder import listing
from singa.errors import DataError
from singa.tensor import Tensor


class Data(NamedTuple):
    train: ImageFolder
    val: ImageFolder
    test: ImageFolder | None


def find_data(args: argparse.Namespace) -> tuple[Data, list[Path]]:
    """Also returns the folders beside train/ that have no part in it."""
    root = args.folder.expanduser()
    folders = folders_in(root)

    def named(*names: str) -> list[Path]:
        """In any case, but the name as it is written here comes first."""
        found = [each for name in names for each in folders if each.name.lower() == name]
        return sorted(found, key=lambda each: each.name not in names)

    used = [each for each in named("train", "training") if not is_class(each)][:1]
    train = ImageFolder(used[0] if used else root, args.image_size)
    if len(train.classes) < 2:
        raise DataError(
            f"{train.root} has only the class {train.classes[0]!r}; name the folder that has a"
            " folder for each class"
        )
    if not used:
        return Data(*train.split(args.val_share), None), []

    def held_out(*names: str) -> ImageFolder | None:
        found = named(*names)
        used.extend(found[:1])
        return ImageFolder(found[0], args.image_size, train.classes) if found else None

    val = held_out("val", "valid", "validation")
    test = held_out("test", "testing")
    unused = [each for each in folders if not any(map(each.samefile, used))]
    parts = train.split(args.val_share) if val is None else (train, val)
    return Data(*parts, test), unused


def is_class(folder: Path) -> bool:
    """A folder named train may hold pictures of trains."""
    return not folders_in(folder)


def folders_in(folder: Path) -> list[Path]:
    return [Path(each) for each in listing(str(folder)) if Path(each).is_dir()]


def freeze_trunk(network: zoo.ResNet, last: str) -> list[layer.Layer]:
    """Returns the layers that are left to train."""
    stem: list[layer.Layer] = [network.conv1, network.bn1, network.maxpool]
    stages = [stem]
    stages += [network.layer1], [network.layer2], [network.layer3], [network.layer4]
    count = STAGES.index(last)
    for each in (each for stage in stages[:count] for each in stage):
        each.freeze()
    return [*(each for stage in stages[count:] for each in stage), network.fc]


def make_optimizer(args: argparse.Namespace) -> opt.Optimizer:
    """Its settings come from `configure`."""
    return opt.AdamW() if args.optimizer == "adamw" else opt.SGD(momentum=0.9)


def configure(optimizer: Any, args: argparse.Namespace, steps: int) -> None:
    rise = int(args.warm_up * steps)
    rest = steps - rise
    schedules = {
        "cosine": opt.CosineDecay(args.lr, rest),
        "step": opt.StepDecay(args.lr, [(rest + 1) // 2, (3 * rest + 3) // 4]),
        "constant": opt.Constant(args.lr),
    }
    optimizer.lr = opt.WarmUp(schedules[args.schedule], rise)
    usual_decay = 0.05 if args.optimizer == "adamw" else 1e-4
    optimizer.weight_decay = usual_decay if args.weight_decay is None else args.weight_decay
    optimizer.set_clip_norm(args.clip_norm or None)


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.dist = args, opt.DistOpt(make_optimizer(args))
        self.rank = rank = Rank(self.dist, args)
        data, unused = find_data(args)
        self.data = data
        self.announce_data()
        if unused:
            rank.print(f"Folders left out: {len(unused)}, such as {str(unused[0])!a}")
        self.batches = self.loader(data.train, train=True)
        self.history: History = []
        self.score = Score()
        self.unfinished = np.zeros(3)  # The totals of an epoch that was stopped.

        if rank.index == 0:
            check_destinations(args)
        self.checkpoint = args.out / "checkpoint"
        resumes = rank.total(self.checkpoint.exists()) != [0]
        if not resumes:
            self.check_images()
        source = args.weights or f"timm/{args.model}.a1_in1k"
        weights = None if resumes or source == "none" else source
        self.network = zoo.RESNETS[args.model](len(data.train.classes), weights=weights)
        self.trained = freeze_trunk(self.network, args.freeze)
        self.saver = self.checkpointer()
        if self.saver.resumed is not None:
            self.resume(self.saver.resumed)
        # The flags win over the checkpoint, so that more --epochs stretch the schedule.
        configure(self.dist.opt, args, steps=args.epochs * len(self.batches))
        self.graphed_step = rank.graphed(self.step)

    def announce_data(self) -> None:
        parts = {name: each for name, each in self.data._asdict().items() if each is not None}
        sizes = ", ".join(f"{len(each)} {name}" for name, each in parts.items())
        self.rank.announce(f"{len(self.data.train.classes)} classes, {sizes} images")
        if skipped := sorted({path for each in parts.values() for path in each.skipped}):
            self.rank.print(f"Files left out: {len(skipped)}, such as {skipped[0]!a}")

    def check_images(self) -> None:
        """Name all that are unreadable now, rather than the first of them an epoch later."""
        rank, folders = self.rank, filter(None, self.data)
        problems = [each for folder in folders for each in folder.problems(rank.index, rank.count)]
        sys.stderr.write("".join(f"error: {each}\n" for each in problems))
        if rank.total(len(problems)) != [0]:
            sys.exit(1)

    def loader(self, folder: ImageFolder, train: bool = False) -> datasets.Loader:
        args, rank = self.args, self.rank
        return datasets.Loader(
            folder, args.batch_size, rank.device, train=train, seed=args.seed,
            rank=rank.index, world_size=rank.count, workers=args.workers,
            mean=zoo.IMAGENET_MEAN, std=zoo.IMAGENET_STD,
            padding=args.image_size // 8, flip=not args.no_flip,
        )  # fmt: skip

    def checkpointer(self) -> checkpoint.Checkpointer:
        try:
            with warnings.catch_warnings():  # The settings come from the flags, afterwards.
                warnings.filterwarnings("ignore", ".* stays as the program has it")
                return checkpoint.Checkpointer(
                    self.checkpoint, self.network, self.dist, keep=1,
                    batches=self.batches.get_states, classes=self.data.train.classes,
                    history=lambda: self.history, unfinished=self.totals,
                )  # fmt: skip
        except DataError as error:
            fail(f"{error}. To start anew, give another --out")

    def resume(self, saved: dict[str, Any]) -> None:
        if saved.get("classes") != self.data.train.classes:
            fail(f"{self.checkpoint} is of other classes. To start anew, give another --out")
        self.batches.set_states(saved["batches"])
        self.history = saved["history"]
        epoch, position = self.batches.epoch, self.batches.position
        if position:
            self.unfinished = saved["unfinished"]
        # Another number of ranks, or batch size, gives an epoch another number of steps.
        self.dist.opt.iter = epoch * len(self.batches) + self.steps_done()
        self.rank.print(f"Resuming from {self.checkpoint}: epochs {epoch}, images {position}")

    def steps_done(self) -> int:
        """In this epoch."""
        return int(self.batches.position // (self.args.batch_size * self.rank.count))

    def totals(self) -> Any:
        """Of this epoch so far, over all ranks."""
        return self.unfinished + self.score.totals(self.rank)

    def step(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits, smoothing = self.network(images), self.args.label_smoothing
        loss = autograd.softmax_cross_entropy(logits, labels, label_smoothing=smoothing)
        self.dist.backward_and_update(loss)
        return logits, loss

    def train_epoch(self) -> tuple[float, float]:
        autograd.training, epoch = True, self.batches.epoch
        for images, labels in progress(
            self.batches, len(self.batches) - self.steps_done(), self.rank
        ):
            logits, loss = self.graphed_step(images, labels)
            self.score.add(logits, labels, loss)
            self.saver.step()
        loss_sum, hits, seen = self.totals()
        self.score, self.unfinished = Score(), np.zeros(3)
        self.batches.set_epoch(epoch + 1)
        self.dist.average(self.trained)  # Each rank has running statistics of its own.
        return loss_sum / seen, hits / seen

    def evaluate(self, folder: ImageFolder) -> tuple[float, float]:
        autograd.training, score, batches = False, Score(), self.loader(folder)
        for images, labels in progress(batches, len(batches), self.rank):
            logits = self.network(images)
            score.add(logits, labels, autograd.softmax_cross_entropy(logits, labels))
        loss_sum, hits, seen = score.totals(self.rank)
        return loss_sum / seen, hits / seen

    def fit(self) -> None:
        while (epoch := self.batches.epoch + 1) <= self.args.epochs:
            start = time.perf_counter()
            row: dict[str, float] = {"epoch": epoch}
            row["train_loss"], row["train_accuracy"] = self.train_epoch()
            row["val_loss"], row["val_accuracy"] = self.evaluate(self.data.val)
            row["lr"], row["seconds"] = self.dist.opt.setting("lr"), time.perf_counter() - start
            self.history.append(row)
            self.saver.save()
            self.rank.print(", ".join(f"{name} {value:.4g}" for name, value in row.items()))
            if self.rank.index == 0 and epoch < self.args.epochs:
                write_metrics(self.history, self.args.out)


@brief_errors()
def finetune(args: argparse.Namespace) -> None:
    run = Run(args)
    try:
        with run.saver:
            run.fit()
    except checkpoint.Stopped:
        run.rank.print(f"Saved {run.checkpoint}")
        return
    run.rank.report_traffic()
    if run.rank.index == 0:
        write_metrics(run.history, args.out)
        write_network(run.network, run.data.train.classes, run.rank.device, args)
    if run.data.test is not None:
        loss, accuracy = run.evaluate(run.data.test)
        run.rank.print(f"test_loss {loss:.4g}, test_accuracy {accuracy:.4g}")


if __name__ == "__main__":
    try:
        finetune(finetune_flags(__doc__).parse_args())
    except (ImportError, OSError) as error:
        fail(error)
