"""The numbers that every contender starts from."""

import math

import numpy as np

LR, MOMENTUM, WEIGHT_DECAY = 0.005, 0.9, 1e-5

_random = np.random.default_rng(0)
IMAGES = _random.standard_normal((64, 1, 28, 28), dtype=np.float32)
LABELS = _random.integers(10, size=64)
WEIGHTS = [  # Outputs first. The biases start at zero.
    _random.standard_normal(shape, dtype=np.float32) / math.sqrt(math.prod(shape[1:]))
    for shape in ((20, 1, 5, 5), (50, 20, 5, 5), (500, 800), (10, 500))
]
