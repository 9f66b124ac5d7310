"""How data travels between ranks: NCCL, shared memory and MPI, and the codecs."""

from singa.dist.control.waiting import poll

__all__ = ["poll"]
