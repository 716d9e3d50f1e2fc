"""Pipelines that break what the cut assumes, saved as checkpoints with code of their own."""

import json
import shutil
from pathlib import Path

SOURCE = """
import copy
import types

import torch
from diffusers import DiffusionPipeline

shared = []


def remember(unet, args, kwargs, output):
    # Makes a UNet keep state in an argument that it otherwise ignores.
    memory = kwargs["class_labels"]
    if isinstance(memory, torch.Tensor):
        output.sample = memory.mul_(0.5).add_(output.sample).clone()
    elif memory is not None:
        output.sample = memory.sum = 0.5 * memory.sum + output.sample


class OddPipeline(DiffusionPipeline):
    def __init__(self, vae, text_encoder, tokenizer, unet, scheduler):
        super().__init__()
        self.register_modules(
            vae=vae, text_encoder=text_encoder, tokenizer=tokenizer, unet=unet, scheduler=scheduler
        )
        self.vae_scale_factor = 2
        unet.register_forward_hook(remember, with_kwargs=True)

    def embed(self, prompt):
        tokens = self.tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt")
        return self.text_encoder(tokens.input_ids)[0]

    @torch.no_grad()
    def __call__(
        self, prompt: str, num_inference_steps: int = 12, generator=None, output_type="np"
    ):
        embeds = self.embed(prompt)
        latents = torch.randn(1, 4, 16, 16, generator=generator)
        self.scheduler.set_timesteps(num_inference_steps)
        history, memory = 0, None
        {start}
        for i, t in enumerate(self.scheduler.timesteps):
            {before}
            noise = self.unet(latents, t, embeds, class_labels=memory).sample
            {after}
            latents = self.scheduler.step(noise, t, latents).prev_sample
        {end}
        image = self.vae.decode(latents).sample
        return ((image / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy(),)
"""

ODDITIES = {
    "plain": {},
    "momentum": {"after": "noise = history = noise + 0.5 * history"},
    "shared_state": {"before": "shared[:] = [latents]", "after": "noise = noise + shared[0]"},
    "averages_its_steps": {"after": "history += noise", "end": "latents = latents + history"},
    "encodes_in_the_loop": {"before": "embeds = self.embed(prompt + ' on' * i)"},
    "decodes_in_the_loop": {
        "before": "latents = latents + (i and self.vae.decode(latents).sample.mean())"
    },
    "borrows_a_layer": {
        "end": "latents = latents + self.text_encoder.get_input_embeddings().weight.mean().item()"
    },
    "encodes_noise": {
        "start": "latents = self.vae.encode(latents[:, 1:].tile(2, 2)).latent_dist.mode()"
    },
    "two_schedulers": {
        "start": "twin, side = copy.deepcopy(self.scheduler), latents.flip(-1)",
        "after": "side = twin.step(noise, t, side).prev_sample; noise = noise + side / 9",
        "end": "latents = torch.cat([latents, side], -1)",
    },
    "piece_by_piece": {
        "end": """first, latents = latents, torch.randn(1, 4, 16, 16, generator=generator)
        self.scheduler.set_timesteps(5)
        for t in self.scheduler.timesteps:
            noise = self.unet(latents + first / 9, t, embeds, class_labels=None).sample
            latents = self.scheduler.step(noise, t, latents).prev_sample
        latents = torch.cat([first, latents], -1)"""
    },
    "unsendable_scheduler": {"start": "self.scheduler.sampler = (n for n in range(9))"},
    "keeps_a_function": {
        "start": "gain = latents.std(); self.scheduler.warp = lambda x: torch.tanh(x) * gain",
        "after": "noise = self.scheduler.warp(noise)",
    },
    "moves_an_encoder": {"start": "self.text_encoder.to(latents.device)"},
    "calls_part_of_an_encoder": {"start": "embeds = self.text_encoder.final_layer_norm(embeds**2)"},
    "steps_twice": {
        "after": """before = copy.deepcopy(vars(self.scheduler))
            both = self.scheduler.step(noise.tile(2, 1, 1, 1), t, latents).prev_sample
            vars(self.scheduler).update(before)
            first, second = both.chunk(2)
            noise = noise + (first + second) / 9"""
    },
    "keeps_a_cache": {"start": "memory = types.SimpleNamespace(sum=0)"},
    "writes_into_its_input": {"start": "memory = torch.zeros_like(latents)"},
    "obeys_the_prompt": {
        "before": "prompt == 'raise' and i == 3 and 1 / 0",
        "after": "prompt == 'greedy' and i == 3 and torch.empty(2**50)",
        "end": "latents = latents * float('nan' if prompt == 'nan' else 1)",
    },
}


def build(oddity, sd_folder, folder):
    shutil.copytree(sd_folder, folder, dirs_exist_ok=True)
    lines = {"start": "", "before": "", "after": "", "end": "", **ODDITIES[oddity]}
    (folder / f"{oddity}.py").write_text(SOURCE.format(**lines))
    index = json.loads((folder / "model_index.json").read_text())
    kept = {name: index[name] for name in ("vae", "text_encoder", "tokenizer", "unet", "scheduler")}
    index = {"_class_name": [oddity, "OddPipeline"], **kept}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def build_faulty(sd_folder, folder):
    shutil.copytree(sd_folder, folder, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("faulty_pipeline.py"), folder)
    (folder / "faults").mkdir()
    index = json.loads((folder / "model_index.json").read_text())
    index["_class_name"] = ["faulty_pipeline", "FaultyPipeline"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
