"""The miniature pipelines by name, each with the arguments that keep a request to it small."""

from collections.abc import Callable
from dataclasses import dataclass

ARCHITECTURES = {}


@dataclass(frozen=True)
class Architecture:
    title: str
    build: Callable
    arguments: dict


def architecture(title, **arguments):
    def register(build):
        ARCHITECTURES[build.__name__] = Architecture(title, build, arguments)
        return build

    return register
