"""The names of dtypes, and the text of `--dtype`."""

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}


def parse_dtype(text: str) -> dict[str, str]:
    """Give dtype names by component. The key "" stands for all the other components."""
    return by_component(text, "dtype", ["auto", *DTYPE_BYTES])


def by_component(text: str, kind: str, choices: list[str]) -> dict[str, str]:
    """Parse `CHOICE,COMPONENT=CHOICE,…`. A choice without a component has an empty key."""
    chosen = {}
    for part in text.split(","):
        component, _, name = (word.strip() for word in part.rpartition("="))
        if name not in choices:
            raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")
        chosen[component] = name
    return chosen


def dtype_in(text: str, component: str, automatic: str) -> str:
    """Give the component's dtype in the text, or `automatic` if the text leaves the choice open."""
    chosen = parse_dtype(text)
    name = chosen.get(component, chosen.get("", "auto"))
    return automatic if name == "auto" else name
