"""Which kinds of adapter a file holds, by its tensors' names."""

import re
from collections.abc import Iterable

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


def kinds_in(names: Iterable[str]) -> set[str]:
    kinds = (next((kind for kind, mark in _MARKS.items() if mark.search(n)), None) for n in names)
    return set(filter(None, kinds))


def is_lycoris(names: Iterable[str]) -> bool:
    """Say whether the file has anything that diffusers would leave out, or read in another way."""
    return any(re.search(r"\.(lokr_|hada_|dora_scale|lora_mid)", name) for name in names)
