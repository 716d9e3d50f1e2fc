"""What a server prints once it is ready."""

import json
import shlex
from pathlib import Path
from typing import Any

from engine.config import ServerConfig
from engine.config.front_end import FrontEndConfig


def banner(config: ServerConfig, port: int | None, status: dict[str, Any]) -> str:
    url = port and _url(config, port)
    serving = [model for model in status["models"] if model["state"] == "ready"]
    names = ", ".join(f"{model['name']} ({model['pipeline']})" for model in serving)
    lines = ["", f"Triptych is serving {names}{f' at {url}' if url else ''}", ""]
    for worker in status["workers"]:
        models = f" for {', '.join(worker['models'])}" if len(status["models"]) > 1 else ""
        lines += [f"  {worker['id']:<12} {_describe(worker, bool(config.ray_address))}{models}"]
    for model in status["models"]:
        if model["error"]:
            lines += ["", f"  {model['name']} failed to load: {model['error']}"]
        elif model.get("why_not_split"):
            lines += ["", f"  {model['name']} runs whole, because {model['why_not_split']}."]
        if fit := model.get("fit"):
            lines += ["", f"  {model['name']} does not fit as it is, so this is its plan:"]
            lines += [f"    {line}" for line in fit]
    lines += [""] + [f"  {_defaults(model)}" for model in serving]
    if toy := not (config.model or config.models):
        lines += [
            "",
            '  This model is a toy that only draws "a COLOUR SHAPE on a COLOUR background".',
            "  For a real one, add --model stabilityai/stable-diffusion-xl-base-1.0",
            "  or, once you have accepted its terms on the hub and set HF_TOKEN,",
            "  --model black-forest-labs/FLUX.1-schnell --default num_inference_steps=4",
        ]
    if config.broker:
        lines += ["", f"  It takes jobs from the broker's queues {config.queue_name}.jobs.*"]
    if not url:
        return "\n".join([*lines, ""])
    prompt = "a red circle on a blue background" if toy else "a lighthouse at dawn"
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key or config.keys_file else ""
    lines += ["", f"  curl {url}/generate{key} {_example(serving[0], status, prompt)}", ""]
    return "\n".join([*lines, *_whereabouts(config, url, config.state_dir)])


def _defaults(model: dict[str, Any]) -> str:
    """Show the defaults, because a distilled model's pipeline does not know it needs few steps."""
    size, steps, frames = model["default_size"], model["default_steps"], model["default_frames"]
    parts = [
        f"{steps} steps" if steps else "the pipeline's own steps",
        "at {}x{}".format(*size) if size else "at the pipeline's own size",
        *[f"with {frames} frames"] * bool(frames),
    ]
    return f"{model['name']} takes {' '.join(parts)}, unless a request or --default says otherwise."


def _example(model: dict[str, Any], status: dict[str, Any], prompt: str) -> str:
    """Return curl's arguments for a request that this model accepts."""
    values = {"prompt": prompt, "class_label": 0}
    body = {field: values.get(field, "BASE64") for field in model["needs"]}
    body |= {} if model is status["models"][0] else {"model": model["name"]}
    kind, file = ("video/mp4", "out.mp4") if model["video"] else ("image/png", "out.png")
    return f"-H 'Accept: {kind}' -d {shlex.quote(json.dumps(body))} -o {file}"


def front_end_banner(config: FrontEndConfig, port: int, broker: str, folder: Path) -> str:
    url = _url(config, port)
    first = f"Triptych takes requests at {url}, for the engines at {broker}"
    return "\n".join(["", first, "", *_whereabouts(config, url, folder)])


def _url(config: FrontEndConfig, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _whereabouts(config: FrontEndConfig, url: str, folder: Path | None) -> list[str]:
    store = "the shared database" if config.database_url else folder
    return [
        f"  Jobs are kept in {store}",
        f"  The console is at {url}/",
        f"  The API reference is at {url}/docs",
        "",
    ]


def _describe(worker: dict[str, Any], with_node: bool) -> str:
    if worker["state"] == "starting":
        return f"is waiting: {worker['error']}" if worker["error"] else "is starting"
    node = f"{worker['node']:<15} " if with_node else ""
    weights = f"{worker['weight_bytes'] / 1e6:>8,.1f} MB  {', '.join(worker['components'])}"
    return f"{node}{worker['device']:<7} pid {worker['pid']:<8} {weights}"
