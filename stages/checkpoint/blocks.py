"""Dividing a component into blocks, which are the parts that offloading moves as a whole.

Only the layers' names and sizes are used. So placement finds the same blocks in a file's header as
a worker finds in the loaded module.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

LARGEST_SHARE = 1 / 16
"""A module is divided while it has more than this share of its component's weights."""
WINDOW_BLOCKS = 2
"""Streaming needs room for so many of the largest block: one in use, and one on its way."""


def find_blocks(sizes: Mapping[str, float]) -> list[list[str]]:
    """Group the layers, whose `sizes` are by their dotted paths. One layer is never divided."""
    most = LARGEST_SHARE * sum(sizes.values())

    def divide(paths: list[str], depth: int) -> Iterator[list[str]]:
        if len(paths) == 1 or sum(sizes[path] for path in paths) <= most:
            yield paths
            return
        children = defaultdict(list)
        for path in paths:
            children[tuple(path.split(".")[:depth])].append(path)
        for child in children.values():
            yield from divide(child, depth + 1)

    return list(divide(list(sizes), 1)) if sizes else []


def largest_block(sizes: Mapping[str, float]) -> float:
    """Give the largest block's share of all the weights."""
    largest = max((sum(map(sizes.__getitem__, block)) for block in find_blocks(sizes)), default=0)
    return largest and largest / sum(sizes.values())
