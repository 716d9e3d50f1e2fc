"""The names of dtypes, and the text of `--dtype`."""

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def parse_dtype(text: str) -> dict[str, str]:
    """Give dtype names by component. The key "" stands for all the other components."""
    chosen = {}
    for part in text.split(","):
        component, _, name = (word.strip() for word in part.rpartition("="))
        if name != "auto" and name not in DTYPE_BYTES:
            raise ValueError(f"unknown dtype {name!r}; choose from auto, {', '.join(DTYPE_BYTES)}")
        chosen[component] = name
    return chosen


def dtype_in(text: str, component: str, automatic: str) -> str:
    """Give the component's dtype in the text, or `automatic` if the text leaves the choice open."""
    chosen = parse_dtype(text)
    name = chosen.get(component, chosen.get("", "auto"))
    return automatic if name == "auto" else name
