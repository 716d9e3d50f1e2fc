"""Pipelines that break what the cut assumes, saved as checkpoints with code of their own."""

import json
import shutil
from pathlib import Path

SOURCE = """
import torch
from diffusers import DiffusionPipeline

shared = []


class OddPipeline(DiffusionPipeline):
    def __init__(self, vae, text_encoder, tokenizer, unet, scheduler):
        super().__init__()
        self.register_modules(
            vae=vae, text_encoder=text_encoder, tokenizer=tokenizer, unet=unet, scheduler=scheduler
        )
        self.vae_scale_factor = 2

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
        history = 0
        for i, t in enumerate(self.scheduler.timesteps):
            {before}
            noise = self.unet(latents, t, embeds).sample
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
    "obeys_the_prompt": {
        "before": "prompt == 'raise' and i == 3 and 1 / 0",
        "after": "prompt == 'greedy' and i == 3 and torch.empty(2**50)",
        "end": "latents = latents * float('nan' if prompt == 'nan' else 1)",
    },
}


def build(oddity, sd_folder, folder):
    shutil.copytree(sd_folder, folder, dirs_exist_ok=True)
    lines = {"before": "", "after": "", "end": "", **ODDITIES[oddity]}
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
