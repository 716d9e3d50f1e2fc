"""Miniature pipelines of real architectures, with random weights."""

from tests.architectures import editing, images, promptless, sounds, videos
from tests.architectures.controlnets import controlnet
from tests.architectures.registry import ARCHITECTURES

__all__ = ["ARCHITECTURES", "controlnet", "editing", "images", "promptless", "sounds", "videos"]
