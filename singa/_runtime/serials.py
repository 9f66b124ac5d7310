"""Layers and bare parameters are numbered as they are created.

That is how ranks, which run one program, can tell whether they mean the same parameter.
"""

count = 0


def take_number() -> int:
    global count
    count += 1
    return count
