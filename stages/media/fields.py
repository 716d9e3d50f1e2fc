"""The request fields that hold pictures, videos and sound, and what pipelines call them."""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    PICTURE = "picture"
    VIDEO = "video"
    SOUND = "sound"


class InputField(NamedTuple):
    kind: Kind
    keywords: tuple[str, ...]
    """The first of these that a pipeline's signature has is given the input."""
    needs: str | None = None
    """It means something only beside this other field."""


INPUTS = {
    "image": InputField(Kind.PICTURE, ("image", "reference_images", "cond_image")),
    "mask_image": InputField(Kind.PICTURE, ("mask_image",), "image"),
    "control_image": InputField(Kind.PICTURE, ("control_image",)),
    "last_image": InputField(Kind.PICTURE, ("last_image",), "image"),
    "video": InputField(Kind.VIDEO, ("video",)),
    "mask_video": InputField(Kind.VIDEO, ("mask_video", "mask"), "video"),
    "control_video": InputField(Kind.VIDEO, ("control_video", "conditioning_frames", "pose_video")),
    "face_video": InputField(Kind.VIDEO, ("face_video",), "control_video"),
    "audio": InputField(Kind.SOUND, ("audio", "src_audio", "initial_audio_waveforms")),
    "reference_audio": InputField(Kind.SOUND, ("reference_audio",)),
}
"""Which of these a request has chooses its task."""
FURTHER_INPUTS = tuple(INPUTS)[3:]
"""Each of these holds one file."""

DURATIONS = (
    "duration",
    "audio_duration",
    "audio_duration_s",
    "audio_length_in_s",
    "audio_end_in_s",
)
"""Pipelines take the seconds of a sound under these names."""


def kind_of(field: str) -> Kind:
    return INPUTS[field].kind if field in INPUTS else Kind.PICTURE


def keyword_for(field: str, parameters: Collection[str]) -> str | None:
    names = DURATIONS if field == "duration" else INPUTS[field].keywords
    return next((name for name in names if name in parameters), None)


def field_for(keyword: str) -> str:
    """Name the request field that gives this keyword of a pipeline."""
    fields = (field for field, own in INPUTS.items() if keyword in own.keywords)
    return "duration" if keyword in DURATIONS else next(fields, keyword)
