"""Train the demo model from nothing: `python -m stages.demo.train OUTPUT_FOLDER`.

It is a Stable Diffusion pipeline in miniature. The VAE learns first; then the text encoder and
the UNet learn together on its latents.
"""

import argparse
import random
from collections.abc import Callable, Iterable
from typing import Any

import diffusers
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from stages.demo.scenes import COLOURS, SHAPES, SIZE, Scene, draw, random_scene

NOISE_SCHEDULE = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
PHRASINGS = (
    "a {0.colour} {0.shape} on a {0.background} background",
    "a {0.colour} {0.shape} on a {0.background} background",
    "{0.colour} {0.shape} on {0.background} background",
    "a {0.colour} {0.shape} on {0.background}",
)


def word_tokenizer(words: Iterable[str], max_length: int) -> Any:
    """Make a CLIP tokenizer that spells out any text and knows each of `words` as one token."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters)]
    merges = []
    for word in words:
        # Letters are merged from the end, so that words with a common beginning do not conflict.
        tail = word[-1] + "</w>"
        for letter in reversed(word[:-1]):
            if letter + tail not in tokens:
                merges.append((letter, tail))
                tokens.append(letter + tail)
            tail = letter + tail
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=max_length)


def pictures(scenes: list[Scene], rng: random.Random) -> torch.Tensor:
    drawn = np.stack([np.asarray(draw(scene, rng)) for scene in scenes])
    return torch.from_numpy(drawn).permute(0, 3, 1, 2) / 127.5 - 1


def fit(model: torch.nn.Module, loss: Callable[[], torch.Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    recent = 0.0
    for step in range(1, steps + 1):
        value = loss()
        optimizer.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        recent += value.item()
        if step % 100 == 0:
            print(f"step {step}/{steps}: loss {recent / 100:.4f}", flush=True)
            recent = 0.0
    model.eval()


def train_vae(steps: int, rng: random.Random) -> Any:
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 16, 32),
        norm_num_groups=2,
        sample_size=SIZE,
        mid_block_add_attention=False,
        scaling_factor=1.0,
    )

    def loss() -> Any:
        target = pictures([random_scene(rng) for _ in range(8)], rng)
        latents = vae.encode(target).latent_dist.mode()
        # The noise teaches the decoder to forgive the denoiser; the penalty keeps latents in ±1.
        decoded = vae.decode(latents + 0.08 * torch.randn_like(latents)).sample
        beyond = (latents.abs() - 0.9).relu().mean()
        return l1_loss(decoded, target) + mse_loss(decoded, target) + beyond

    fit(vae, loss, steps, 3e-3)
    # Only the mean was trained. Pipelines sample around it, so the variance is set to nothing.
    variances = slice(vae.config.latent_channels, None)
    vae.quant_conv.weight.data[variances], vae.quant_conv.bias.data[variances] = 0, -30
    return vae


def train_denoiser(vae: Any, steps: int, rng: random.Random) -> Any:
    tokenizer = word_tokenizer(["on", "background", *COLOURS, *SHAPES], max_length=16)
    text_encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=16,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIZE // 4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 48, 64),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=48,
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text",
        addition_embed_type_num_heads=4,
    )
    scenes = [random_scene(rng) for _ in range(20_000)]
    with torch.no_grad():
        batches = (pictures(scenes[i : i + 50], rng) for i in range(0, len(scenes), 50))
        latents = torch.cat([vae.encode(batch).latent_dist.mode() for batch in batches])
    noising = diffusers.DDPMScheduler(**NOISE_SCHEDULE)

    def loss() -> torch.Tensor:
        chosen = rng.sample(range(len(scenes)), 32)
        # One prompt in ten is empty, for classifier-free guidance.
        prompts = [
            rng.choice(PHRASINGS).format(scenes[i]) if rng.random() > 0.1 else "" for i in chosen
        ]
        tokens = tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
        clean = latents[chosen]
        noise = torch.randn_like(clean)
        # Place and shape are settled under heavy noise, so most of the practice goes there.
        times = (torch.rand(len(chosen)) ** 0.6 * 1000).long().clamp(max=999)
        predicted = unet(noising.add_noise(clean, noise, times), times, text_encoder(tokens)[0])
        return mse_loss(predicted.sample, noising.get_velocity(clean, noise, times))

    fit(torch.nn.ModuleList([text_encoder, unet]), loss, steps, 2e-3)
    # Thresholding keeps the pipeline's default guidance of 7.5 from overshooting the latents.
    sampler = diffusers.DPMSolverMultistepScheduler
    return diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=unet,
        scheduler=sampler(**NOISE_SCHEDULE, thresholding=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=8000)
    options = parser.parse_args()
    torch.manual_seed(0)
    rng = random.Random(0)
    vae = train_vae(options.vae_steps, rng)
    train_denoiser(vae, options.steps, rng).save_pretrained(options.output)


if __name__ == "__main__":
    main()
