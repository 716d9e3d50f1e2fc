"""A prompt is projected once for each sample, and never from stale values."""

import pytest
import torch

from stages import Denoiser
from stages.features import projections
from stages.features.linears import Linears
from stages.features.lora_slots import LoraSlots
from tests.families import arguments
from tests.stages.batching.test_batching import assert_all_match, denoise


@pytest.mark.parametrize(("family", "name"), [("sdxl", "attn2.to_k"), ("flux", "context_embedder")])
def test_a_layer_that_takes_the_prompt_multiplies_once_for_each_sample(
    checkpoint, monkeypatch, family, name
):
    folder, requests = checkpoint(family), [arguments(family, prompt=p) for p in ("red", "blue")]
    denoiser = Denoiser(folder, batch_tokens=10**6)
    denoise(folder, requests, denoiser)
    model, computed, stock_class = denoiser.runner.model, [], projections.stock_class
    monkeypatch.setattr(projections, "stock_class", lambda c: computed.append(c) or stock_class(c))

    works = denoise(folder, requests, denoiser)

    layers = model.linears.projections.layers
    modules = model.interceptors.modules.values()
    assert any(p.endswith(name) and m in layers for one in modules for p, m in one.named_modules())
    assert len(computed) == 3 * len(layers)  # `denoise` first runs one of the two alone.
    assert_all_match(folder, requests, works)


@torch.no_grad()
def test_writing_into_the_prompt_or_the_result_leaves_nothing_stale():
    layer, prompt = torch.nn.Linear(3, 2), torch.ones(1, 4, 3)
    known = Linears([layer], LoraSlots()).projections

    def through_a_pass(before_the_layer=lambda: None):
        known.begin(prompt, [prompt])
        before_the_layer()
        output = layer(prompt)
        known.end()
        torch.testing.assert_close(output, prompt @ layer.weight.T + layer.bias)
        return output

    through_a_pass().zero_()
    through_a_pass()
    prompt += 1
    through_a_pass()
    through_a_pass(lambda: prompt.mul_(2))
