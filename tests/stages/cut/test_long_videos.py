"""A long video is decoded in pieces, with stock's frames and in memory that does not grow."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.cut import pieces
from stages.media.inputs import blank_like
from stages.media.made import Frames, Made
from stages.probe.dry_run import DryRun
from tests import families
from tests.architectures import parts

pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture(autouse=True)
def any_video_is_long(monkeypatch):
    monkeypatch.setattr("stages.cut.run.DECODE_TOKENS", 0)


def denoised(folder, request):
    runner = Denoiser(folder).runner
    work = runner.complete([Encoder(folder).encode(request, seed=3)])[0].work()
    return replace(work, in_pieces=True)


@pytest.mark.parametrize(
    ("family", "frames", "way"),
    [
        ("wan", 17, pieces.in_chunks),
        ("wan_ti2v", 13, pieces.in_chunks),
        ("cogvideox", 25, pieces.in_chunks),
        ("ltx", 9, pieces.at_once),
        ("ltx", 201, pieces.in_windows),
        ("ltx2_with_sound", 121, pieces.in_windows),
    ],
)
def test_the_pieces_are_stocks_frames(checkpoint, family, frames, way):
    folder = checkpoint(family)
    request = families.arguments(family, num_frames=frames, num_inference_steps=2)
    decoder = Decoder(folder).runner

    [made] = Made.of(decoder.complete([denoised(folder, request)])[0].result).pictures

    [used] = pieces._known[decoder.model.interceptors.modules["vae"]].values()
    assert isinstance(made, Frames) and getattr(used, "func", used) is way
    families.assert_matches(np.stack([*made]) / 255, families.stock(folder, request, 3)[0])


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["wan_v2v", "ltx"])
def test_ten_times_the_frames_take_less_than_half_as_much_again(checkpoint, family):
    folder, short = checkpoint(family), {"wan_v2v": 9, "ltx": 121}[family]
    decoder = Decoder(folder).runner

    def peak(frames, in_pieces=True):
        length = {"video": parts.film(32, 32, 1) * frames}
        length = length if family == "wan_v2v" else {"num_frames": frames}
        request = families.arguments(family, num_inference_steps=2, **length)
        work = replace(denoised(folder, request), in_pieces=in_pieces)
        if "video" in request:
            work = replace(work, arguments=request | {"video": blank_like(request["video"])})
        decoder.complete([work])  # The first time, the ways are tried.
        with DryRun() as counted:
            decoder.complete([work])
        return counted.peak

    long = 10 * short - 1 if family == "wan_v2v" else 10 * short - 9
    assert peak(long) < 1.5 * peak(short) < peak(long, in_pieces=False)


@pytest.mark.parametrize("touched", ["pixels", "frames"])
def test_a_pipeline_that_works_on_its_video_gets_the_real_one(checkpoint, touched):
    folder, request = checkpoint("wan"), families.arguments("wan", num_inference_steps=2)
    decoder = Decoder(folder).runner
    interceptors = decoder.model.interceptors
    pipeline, call = interceptors.pipeline, interceptors.call
    if touched == "pixels":
        decode = type(pipeline.vae).decode
        type(pipeline.vae).decode = lambda *a, **k: (torch.flip(decode(*a, **k)[0], [2]) * 1,)
    else:
        interceptors.call = lambda *arguments: (1 * call(*arguments).frames[:, ::-1],)

    [made] = Made.of(decoder.complete([denoised(folder, request)])[0].result).pictures

    families.assert_matches(made, families.stock(folder, request, 3)[0][::-1])
