"""Fine-tunes: copies of a checkpoint in which some components have other weights."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def fine_tune(base, folder, *components, seed=0):
    """As from another trainer, every config also says that it came from somewhere else."""
    shutil.copytree(base, folder)
    generator = torch.Generator().manual_seed(seed)
    for file in (f for name in components for f in (folder / name).glob("*.safetensors")):
        weights = load_file(file)
        noise = {k: torch.randn(w.shape, generator=generator) for k, w in weights.items()}
        tuned = {key: weight * (1 + 0.3 * noise[key]) for key, weight in weights.items()}
        file.unlink()
        save_file(tuned, file, {"format": "pt"})
    for file in folder.glob("*/config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"_name_or_path": str(folder)}))
    return folder
