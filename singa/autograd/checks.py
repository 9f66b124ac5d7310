"""The checks that operators use most. All are in `singa.ops.checks`."""

from singa.ops.checks import gradient_of, rank, same_floats

__all__ = ["gradient_of", "rank", "same_floats"]
