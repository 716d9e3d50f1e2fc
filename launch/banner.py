"""What `serve` prints once it is ready."""

from typing import Any

DEMO_PROMPT = "a red circle on a blue background"


def banner(url: str, status: dict[str, Any], is_demo: bool) -> str:
    model = status["models"][0]
    lines = ["", f"Triptych is serving {model['name']} ({model['pipeline']}) at {url}", ""]
    for worker in status["workers"]:
        weight = f"{worker['weight_bytes'] / 1e6:,.1f} MB"
        lines.append(
            f"  {worker['id']:<12} {worker['device']:<7} pid {worker['pid']:<8} {weight:>11}"
            f"  {', '.join(worker['components'])}"
        )
    if not model["split"]:
        lines += ["", f"  The pipeline runs whole, because {model['why_not_split']}."]
    prompt = DEMO_PROMPT if is_demo else "a lighthouse at dawn"
    lines += [
        "",
        f"""  curl {url}/generate -H 'Accept: image/png' -d '{{"prompt": "{prompt}"}}' -o out.png""",
        "",
        f"  The API reference is at {url}/docs",
    ]
    if is_demo:
        lines += [
            "",
            '  This model is a toy that only draws "a COLOUR SHAPE on a COLOUR background".',
            "  For a real one, add --model black-forest-labs/FLUX.1-schnell",
        ]
    return "\n".join([*lines, ""])
