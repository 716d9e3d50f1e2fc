"""A tiled decode that several decoders share."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from tests.families import arguments
from tests.stages.parallel.teams import workers

SMALL_TILES = {
    "sd": {},
    "wan": {"tile_sample_min_height": 24, "tile_sample_min_width": 24}
    | {"tile_sample_stride_height": 16, "tile_sample_stride_width": 16},
    "cogvideox": {"tile_latent_min_height": 4, "tile_latent_min_width": 4}
    | {"tile_sample_min_height": 32, "tile_sample_min_width": 32}
    | {"tile_overlap_factor_height": 0.25, "tile_overlap_factor_width": 0.25},
}


def tiled(checkpoint, family):
    """Gives work whose whole decode has killed a worker."""
    folder = checkpoint(family)
    more = {"num_frames": 17} if family == "cogvideox" else {}
    request = arguments(family, num_inference_steps=2, width=64, height=48, **more)
    [work] = Denoiser(folder).denoise([Encoder(folder).encode(request, 0)])
    return folder, replace(work, memory_kills=1)


def count_calls(team, family):
    """Gives each worker's list of the tiles, or pieces of them, that it really decoded."""
    calls = [[] for _ in team.models]
    for model, own in zip(team.models, calls, strict=True):
        vae = model.interceptors.modules["vae"]
        vae.decoder.conv_in.register_forward_pre_hook(lambda *_, to=own: to.append(None))
    vars(team.models[0].interceptors.modules["vae"]).update(SMALL_TILES[family])
    return calls


@pytest.mark.parametrize("family", SMALL_TILES)
def test_the_decoders_divide_the_tiles_and_give_the_same_pixels(checkpoint, family):
    folder, work = tiled(checkpoint, family)
    with workers(Decoder, folder, 3) as team:
        calls = count_calls(team, family)
        alone, whole = team.leader.decode(work), len(calls[0])
        calls[0].clear()
        loan = team.lend(2)
        shared = team.leader.decode(work)

    assert loan.failure is None and alone.std() > 0.01
    np.testing.assert_allclose(shared, alone, rtol=0, atol=1e-5)
    assert sum(map(len, calls)) == whole and max(map(len, calls)) <= whole / 2


@pytest.mark.parametrize("fault", ["raises", "draws noise"])
def test_the_leader_decodes_alone_what_cannot_be_shared(checkpoint, fault):
    folder, work = tiled(checkpoint, "sd")

    def strike(_, inputs):
        if fault == "raises":
            raise torch.OutOfMemoryError("no room")
        return inputs[0] + torch.randn_like(inputs[0])

    with workers(Decoder, folder, 2) as team:
        # Threads have one global generator, so only the leader may draw from it.
        vae = team.models[fault == "raises"].interceptors.modules["vae"]
        vae.decoder.conv_in.register_forward_pre_hook(strike)
        alone, loan = team.leader.decode(work), team.lend(1)
        shared = team.leader.decode(work)

    assert ("no room" if fault == "raises" else "draws noise") in loan.failure
    np.testing.assert_array_equal(shared, alone)
