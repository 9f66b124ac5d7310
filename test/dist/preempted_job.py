"""Trains with a Checkpointer, and leaves its result in a folder: `FOLDER EPOCHS KILLS`.

In each of torchrun's first KILLS attempts one rank is killed at a random moment. Every other time
that is the writer of a checkpoint, at one of its file operations.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np

from singa import autograd, checkpoint, datasets, device, dist, layer, opt, tensor

SAMPLES, BATCH, SAVE_STEPS = 1000, 10, 3


def data(seed, count):
    x = np.random.default_rng(seed).standard_normal((count, 8), "f")
    return x, (x[:, :4] + x[:, 4:]).argmax(1)


class Net(layer.Layer):
    def __init__(self):
        self.hidden, self.drop, self.out = (
            layer.Linear(8, 32),
            layer.Dropout(0.1),
            layer.Linear(32, 4),
        )

    def forward(self, x):
        return self.out(self.drop(autograd.relu(self.hidden(x))))


def train(folder, epochs, before_step):
    sgd = opt.DistOpt(opt.SGD(opt.ExponentialDecay(0.1, 100, 0.3), momentum=0.9))
    device.get_default_device().SetRandSeed(0)
    net, autograd.training = Net(), True
    loader = datasets.DataLoader((*data(0, SAMPLES), np.arange(SAMPLES)), BATCH, train=True)
    seen = tensor.zeros((epochs, SAMPLES))  # It is saved, so steps that a restart undoes are too.
    path, extra = folder / "saved/checkpoint", {"loader": loader, "seen": lambda: seen}
    with checkpoint.Checkpointer(path, net, sgd, steps=SAVE_STEPS, **extra) as saver:
        if saver.resumed:
            seen += saver.resumed["seen"]
        steps = 0
        while loader.epoch < epochs:
            for x, y, indices in loader:
                before_step(steps)
                sgd.backward_and_update(autograd.softmax_cross_entropy(net(x), y))
                counts = np.zeros(seen.shape, "f")
                np.add.at(counts[loader.epoch], tensor.to_numpy(indices), 1)
                dist.all_reduce(counts := tensor.from_numpy(counts))
                seen += counts
                saver.step()
                steps += 1
    autograd.training, (x, y) = False, data(1, 10_000)
    accuracy = (tensor.to_numpy(net(tensor.from_numpy(x))).argmax(1) == y).mean()
    result = {name: tensor.to_numpy(each) for name, each in net.get_states().items()}
    np.savez(folder / f"{dist.rank()}.npz", accuracy=accuracy, seen=tensor.to_numpy(seen), **result)


def killer(folder, attempt):
    chance = random.Random(attempt)
    in_save, step = attempt % 2, chance.randrange(SAVE_STEPS + 1, 4 * SAVE_STEPS)
    victim, operations = 0 if in_save else chance.randrange(dist.world_size()), chance.randrange(5)

    def die():
        os.write(1, f"<killed in {'a save' if in_save else 'a step'}>\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    def count_down(event, arguments):
        nonlocal operations
        if event.startswith(("open", "os.")) and str(folder) in str(arguments):
            operations -= 1
            if operations < 0:
                die()

    def before_step(steps):
        if (steps, dist.rank()) == (step, victim):
            if in_save:
                sys.addaudithook(count_down)
            else:
                threading.Timer(chance.uniform(0, 0.002), die).start()

    return before_step


if __name__ == "__main__":
    folder, epochs, kills = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    train(folder, epochs, killer(folder, attempt) if attempt < kills else lambda _: None)
