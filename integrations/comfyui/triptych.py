"""A ComfyUI node that has a Triptych server make its pictures.

Copy this file into ComfyUI's `custom_nodes` folder. It needs nothing that ComfyUI does not have.
"""

import base64
import contextlib
import importlib
import io
import json
import os
import urllib.error
import urllib.request
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from PIL import Image

SILENCE_SECONDS = 60
"""The server sends something every few seconds while a job waits or runs."""


class TriptychGenerate:
    CATEGORY = "Triptych"
    DESCRIPTION = (
        "Runs a job on a Triptych server. A zero or an empty text takes the model's default."
    )
    FUNCTION = "generate"
    RETURN_TYPES = ("IMAGE", "STRING")
    RETURN_NAMES = ("images", "warnings")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        text = ("STRING", {"multiline": True, "default": ""})
        side = ("INT", {"default": 0, "min": 0, "max": 16384, "step": 8})
        required = {
            "url": ("STRING", {"default": _own_server()}),
            "model": ("STRING", {"default": ""}),
            "prompt": text,
            "negative_prompt": text,
            "seed": ("INT", {"default": 0, "min": 0, "max": 2**62, "control_after_generate": True}),
            "steps": ("INT", {"default": 0, "min": 0, "max": 1000}),
            "cfg": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 100.0, "step": 0.1}),
            "width": side,
            "height": side,
            "batch_size": ("INT", {"default": 1, "min": 1, "max": 16}),
            "denoise": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 1.0, "step": 0.01}),
        }
        tip = 'Any other request fields as JSON, such as {"lora": "ink", "then": [{"upscale": 2}]}'
        optional = {
            "image": ("IMAGE",),
            "mask": ("MASK",),
            "control_image": ("IMAGE",),
            "ip_adapter_image": ("IMAGE",),
            "fields": ("STRING", {"multiline": True, "default": "", "tooltip": tip}),
        }
        return {"required": required, "optional": optional}

    def generate(
        self, url: str, prompt: str, seed: int, fields: str = "", **inputs: Any
    ) -> tuple[torch.Tensor, str]:
        names = {"steps": "num_inference_steps", "cfg": "guidance_scale", "batch_size": "n"}
        names |= {"denoise": "strength", "mask": "mask_image"}
        request = {"prompt": prompt, "seed": seed, "prompt_syntax": "a1111"}
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                # ComfyUI's loader gives a mask of zeros for a picture that has none.
                if name != "mask" or value.any():
                    request[names.get(name, name)] = _pictures(value, is_mask=name == "mask")
            elif value:
                request[names.get(name, name)] = value
        job = _run(url, request | _object(fields))
        frames = [_tensor(output) for output in job["outputs"]]
        return torch.stack(frames), "\n".join(job["warnings"])


def _own_server() -> str:
    return os.environ.get("TRIPTYCH_URL", "http://localhost:8000")


def _with_scheme(url: str) -> str:
    url = url.strip().rstrip("/")
    return url if url.startswith(("http://", "https://")) else f"http://{url}"


def _object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text.strip() or "{}")
    except ValueError as error:
        raise ValueError(f"fields: is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("fields: must be a JSON object")
    return fields


def _pictures(batch: torch.Tensor, is_mask: bool) -> str | list[str]:
    """An image is (batch, height, width, colours) from 0 to 1, and a mask has no colours."""
    texts = []
    for one in batch.reshape(-1, *batch.shape[-2:])[:1] if is_mask else batch:
        levels = (one.float().cpu().numpy().clip(0, 1) * 255).round().astype(np.uint8)
        Image.fromarray(levels).save(file := io.BytesIO(), "png", compress_level=1)
        texts.append(base64.b64encode(file.getvalue()).decode())
    return texts[0] if len(texts) == 1 else texts


def _tensor(output: dict[str, Any]) -> torch.Tensor:
    if not output["content_type"].startswith("image/"):
        raise ValueError('this node takes pictures; for a video model, give {"num_frames": 1}')
    image = Image.open(io.BytesIO(base64.b64decode(output["b64_json"]))).convert("RGB")
    return torch.from_numpy(np.array(image)).float() / 255


def _run(url: str, request: dict[str, Any]) -> dict[str, Any]:
    """Follow the job to its end. Leaving early, as ComfyUI's Cancel does, cancels it."""
    try:
        bar = importlib.import_module("comfy.utils").ProgressBar(1)
        check = importlib.import_module(
            "comfy.model_management"
        ).throw_exception_if_processing_interrupted
    except ImportError:
        bar, check = None, lambda: None
    with contextlib.closing(_events(_with_scheme(url), request | {"stream": True})) as events:
        for name, data in events:
            check()
            if name == "progress" and bar:
                bar.update_absolute(data["step"], data["steps"] or data["step"])
            elif name == "succeeded":
                return dict(data)
            elif name in ("failed", "cancelled", "error"):
                raise RuntimeError(f"Triptych: {(data['error'] or {}).get('message', name)}")
    raise RuntimeError("Triptych: the server went away before the job finished")


def _events(url: str, body: dict[str, Any]) -> Generator[tuple[str, Any], None, None]:
    request = urllib.request.Request(f"{url}/generate", json.dumps(body).encode())
    # Workflows are shared, and one could name any server. So the key is never part of a workflow,
    # and goes only to the server that the environment names.
    if (key := os.environ.get("TRIPTYCH_API_KEY")) and url == _with_scheme(_own_server()):
        request.add_unredirected_header("Authorization", f"Bearer {key.partition(',')[0]}")
    try:
        with urllib.request.urlopen(request, timeout=SILENCE_SECONDS) as answer:
            name = ""
            for line in answer:
                field, _, value = line.decode().rstrip("\n").partition(": ")
                name = value if field == "event" else name
                yield (name, json.loads(value)) if field == "data" else ("", None)
    except urllib.error.HTTPError as error:
        message = f"{url} answered {error.code}"
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = json.load(error)["error"]["message"]
        raise RuntimeError(f"Triptych: {message}") from None
    except OSError as error:
        raise RuntimeError(f"Triptych: cannot reach {url}: {error}") from None


NODE_CLASS_MAPPINGS = {"TriptychGenerate": TriptychGenerate}
NODE_DISPLAY_NAME_MAPPINGS = {"TriptychGenerate": "Generate with Triptych"}
