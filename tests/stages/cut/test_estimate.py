"""What a preview shows."""

from dataclasses import replace

import diffusers
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.cut.estimate import as_if_last
from stages.model.interceptors import CallKind, InterceptedCall
from tests.architectures import ARCHITECTURES
from tests.families import arguments


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[
            (name, {"prediction_type": kind})
            for name in ("DDIM", "EulerDiscrete", "DPMSolverMultistep")
            for kind in ("epsilon", "v_prediction")
        ],
        ("EulerDiscrete", {"timestep_spacing": "leading"}),
        ("FlowMatchEulerDiscrete", {"shift": 3.0}),
        ("UniPCMultistep", {"prediction_type": "flow_prediction", "use_flow_sigmas": True}),
    ],
)
def test_a_perfect_prediction_gives_the_clean_latents_at_once(name, options):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**options)
    scheduler.set_timesteps(10)
    clean, noise = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    time, kind = scheduler.timesteps[4], options.get("prediction_type", "epsilon")
    mix = getattr(scheduler, "add_noise", None) or (lambda x, n, t: scheduler.scale_noise(x, t, n))
    noisy, predicted = mix(clean, noise, time[None]), noise
    if "Flow" in name or "flow" in kind:
        predicted = noise - clean
    elif kind == "v_prediction":
        kept = scheduler.alphas_cumprod[int(time)]
        predicted = kept**0.5 * noise - (1 - kept) ** 0.5 * clean
    step = InterceptedCall(
        CallKind.STEP, "", scheduler, type(scheduler).step, (predicted, time, noisy), {}
    )

    output = step.proceed()

    torch.testing.assert_close(as_if_last(step, output)[0], clean, atol=1e-3, rtol=0)
    assert (output[0] - clean).abs().max() > 0.5


VIDEOS = [name for name, kind in ARCHITECTURES.items() if "num_frames" in kind.arguments]


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.thorough] * (f != "wan")) for f in VIDEOS]
)
def test_a_videos_preview_decodes_one_frame(checkpoint, family):
    folder = checkpoint(family)
    work = Encoder(folder).encode(arguments(family, num_inference_steps=3), 0)
    [run], decoder = Denoiser(folder).runner.complete([work], steps=1), Decoder(folder)
    work, values = replace(run.work(), cursor=run.estimate()), []
    decoder.runner.model.interceptors.modules["vae"].decoder.register_forward_pre_hook(
        lambda _, inputs: values.append(inputs[0].numel())
    )
    whole, all_values = decoder.decode(work), sum(values)
    values.clear()

    preview = decoder.decode(replace(work, preview=True))

    assert sum(values) <= all_values / 2 and preview.shape[2:] == whole.shape[2:]
    assert preview.std() > 0.01
