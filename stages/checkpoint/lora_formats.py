"""Which kinds of adapter a file holds, by its tensors' names and by the settings in it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

LORA, LOKR, LOHA = "LoRA", "LoKr", "LoHa"
_MARKS = {
    "DoRA": re.compile(r"dora_scale|lora_magnitude_vector"),
    LOKR: re.compile(r"lokr_"),
    LOHA: re.compile(r"hada_"),
    "OFT": re.compile(r"(^|[._])oft_"),
    "IA3": re.compile(r"ia3_|\.on_input$"),
    # Kohya's names all begin with `lora_`, whatever their kind.
    LORA: re.compile(r"lora[._]?(a|b|down|up|linear_layer)\b|lora\d*\.", re.IGNORECASE),
}
_HARMLESS = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "target_modules"),
    *("exclude_modules", "use_dora", "use_rslora", "bias", "lora_bias", "fan_in_fan_out"),
    *("init_lora_weights", "inference_mode", "peft_type", "peft_version", "task_type"),
    *("base_model_name_or_path", "revision", "megatron_core", "qalora_group_size"),
}
"""PEFT's other settings may copy layers, import modules or draw on data, if they are on."""
_PLAIN_NAME = re.compile(r"\^?[\w.-]{1,500}")


def kinds_in(names: Iterable[str]) -> set[str]:
    kinds = (next((kind for kind, mark in _MARKS.items() if mark.search(n)), None) for n in names)
    return set(filter(None, kinds))


def is_lycoris(names: Iterable[str]) -> bool:
    """Say whether the file has anything that diffusers would leave out, or read in another way."""
    return any(re.search(r"\.(lokr_|hada_|dora_scale|lora_mid)", name) for name in names)


def settings_in(metadata: Mapping[str, str] | None) -> list[tuple[str, Any]]:
    """Give the settings that diffusers has saved for PEFT, without their components' names."""
    try:
        saved = json.loads((metadata or {}).get("lora_adapter_metadata", "{}"))
        return [(key.rpartition(".")[2], value) for key, value in saved.items()]
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("has a lora_adapter_metadata that is no JSON object") from None


def require_base_unchanged(settings: Iterable[tuple[str, Any]]) -> None:
    """PEFT would take such a LoRA's first values out of the model's weights, which all share."""
    for key, how in settings:
        if key == "init_lora_weights" and how not in (True, False, "gaussian", "orthogonal", "eva"):
            advice = "convert it to a plain LoRA, as PEFT can"
            raise ValueError(f"began as {str(how)[:30]}, which changes the model itself; {advice}")


def require_plain(names: Iterable[str], settings: Iterable[tuple[str, Any]]) -> None:
    """Refuse a stranger's file that could stall a worker. PEFT takes layers' names as patterns."""
    patterns = list(names)
    for key, value in settings:
        if value and key not in _HARMLESS:
            raise ValueError(f"sets {key[:50]}, which only an admin's LoRA may")
        if value and key.endswith(("_pattern", "_modules")):
            patterns += map(str, value) if isinstance(value, list | dict) else [str(value)]
    if odd := next((text for text in patterns if not _PLAIN_NAME.fullmatch(text)), None):
        raise ValueError(
            f"names a layer by a pattern, {odd[:50]!r}, which only an admin's LoRA may"
        )
