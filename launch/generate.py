"""Make an image or a video: on a server if --url is given, else with an engine of its own."""

import argparse
import base64
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from engine import Config, Engine, JobError, StartError
from engine.request import Request
from launch.flags import Parser, fail
from launch.process import interrupt_once, show_log

_FIELDS = {
    "seed": ["--seed"],
    "n": ["-n", "--n"],
    "size": ["--size"],
    "width": ["--width"],
    "height": ["--height"],
    "num_inference_steps": ["--steps", "--num-inference-steps"],
    "guidance_scale": ["--guidance-scale"],
    "negative_prompt": ["--negative-prompt"],
    "strength": ["--strength"],
    "num_frames": ["--frames", "--num-frames"],
    "fps": ["--fps"],
}
_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".mp4": "mp4"}


def main(argv: list[str] | None = None) -> None:
    parser = Parser("generate", __doc__)
    parser.add_argument("prompt")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="out.png, or out.mp4")
    picture: dict[str, Any] = {"type": _as_base64, "metavar": "FILE"}
    parser.add_argument("--image", action="append", help="to start from, or to edit", **picture)
    parser.add_argument("--mask", "--mask-image", help="white or transparent repaints", **picture)
    parser.add_argument("--control-image", action="append", help="for a ControlNet", **picture)
    parser.add_argument("--url", help="a running server")
    parser.add_argument("--api-key", help="for that server; or set TRIPTYCH_API_KEY")
    for name, flags in _FIELDS.items():
        parser.add_argument(*flags, dest=name, metavar="VALUE")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any other request field"
    )
    parser.add_settings(Config)
    options = parser.parse(argv)

    output: Path = options.output or Path("out.png")
    if output.suffix.lower() not in _FORMATS:
        parser.error(f"--output: the name must end in {', '.join(_FORMATS)}")
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        parser.error(f"--output: cannot write to {output}")
    fields = {name: getattr(options, name) for name in ("prompt", *_FIELDS)}
    fields |= {
        "image": options.image,
        "mask_image": options.mask,
        "control_image": options.control_image,
        **parser.pairs("--set", options.set),
    }
    if options.output:
        fields["output_format"] = _FORMATS[output.suffix.lower()]
    try:
        Request.parse(fields, {}).settled()
        if options.url:
            key = options.api_key or os.environ.get("TRIPTYCH_API_KEY", "").partition(",")[0]
            model = {"model": options.model[-1]} if options.model else {}
            job = on_server(options.url, key, fields | model)
        else:
            job = in_process(parser.settings(Config, options), fields)
    except (JobError, StartError) as error:
        fail(error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    suffix = "." + job["outputs"][0]["content_type"].partition("/")[2]
    save(job, options.output or output.with_suffix(suffix))


def _as_base64(path: str) -> str:
    try:
        return base64.b64encode(Path(path).read_bytes()).decode()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None


def in_process(config: Config, fields: dict[str, Any]) -> dict[str, Any]:
    show_log()
    # For one request, a single worker starts sooner than three and runs as fast.
    fused = {name: 0 for name in ("encoders", "decoders") if name not in config.model_fields_set}
    engine = Engine(config=config.model_copy(update=fused))
    interrupt_once(then=engine.hurry)
    with engine, tqdm(unit="step") as bar:
        return engine.generate(**fields, on_progress=_mover(bar)).as_json("", inline=True)


def on_server(url: str, key: str, fields: dict[str, Any]) -> dict[str, Any]:
    address = f"{'' if '://' in url else 'http://'}{url.rstrip('/')}/generate"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = {**fields, "stream": True}
    try:
        with httpx.stream("POST", address, json=body, headers=headers, timeout=30) as answer:
            if not answer.is_success:
                fail(json.loads(answer.read())["error"]["message"])
            with tqdm(unit="step") as bar:
                for line in answer.iter_lines():
                    data: dict[str, Any] = json.loads(line[5:]) if line.startswith("data:") else {}
                    if "step" in data:
                        _mover(bar)(data["step"], data["steps"])
                    elif data.get("error") or data.get("status") == "cancelled":
                        fail(data["error"]["message"] if data["error"] else "the job was cancelled")
                    elif "outputs" in data:
                        return data
                    elif "position" in data:
                        bar.set_description(f"number {data['position']} in the queue")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        fail(f"cannot reach {url}: {error}")
    except (ValueError, KeyError, TypeError):
        fail(f"{url} does not answer like a Triptych server")
    fail("the server went away before the job finished")


def _mover(bar: "tqdm[Any]") -> Callable[[int, int], None]:
    def move(step: int, steps: int) -> None:
        bar.total, bar.desc = steps, ""
        bar.update(step - bar.n)

    return move


def save(job: dict[str, Any], path: Path) -> None:
    for warning in job["warnings"]:
        print(f"warning: {warning}")
    for index, output in enumerate(job["outputs"]):
        file = path.with_stem(f"{path.stem}-{index}") if len(job["outputs"]) > 1 else path
        file.write_bytes(base64.b64decode(output["b64_json"]))
        print(f"{file} ({output['width']}x{output['height']}, seed {output['seed']})")


if __name__ == "__main__":
    main()
