"""Layers and bare parameters are numbered as they are created.

That is how ranks, which run one program, can tell whether they mean the same parameter. A layer
that can have no parameters takes no number, so one rank may make more of those than another.
"""

count = 0


def take_number() -> int:
    global count
    count += 1
    return count
