"""How a model is loaded and run."""

from dataclasses import dataclass, replace

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    dtype: str = "auto"
    """A name, with exceptions by component if needed: `bfloat16,vae=float32`."""
    max_batch_size: int = 8
    batch_tokens: int | None = None
    """The most tokens in one forward pass. None measures how many the device gains from."""
    prompt_cache_bytes: int = 512 * 2**20

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)

    def with_dtype(self, automatic: str) -> "Options":
        """These options, with `automatic` wherever they leave the dtype to the device."""
        chosen = {"": "auto", **parse_dtype(self.dtype)}
        parts = (f"{key}={automatic if name == 'auto' else name}" for key, name in chosen.items())
        return replace(self, dtype=",".join(parts))

    def dtype_of(self, component: str, automatic: str) -> str:
        chosen = parse_dtype(self.dtype)
        name = chosen.get(component, chosen.get("", "auto"))
        return automatic if name == "auto" else name


def parse_dtype(text: str) -> dict[str, str]:
    """Dtype names by component, under "" for all the others."""
    chosen = {}
    for part in text.split(","):
        component, _, name = (word.strip() for word in part.rpartition("="))
        if name != "auto" and name not in DTYPE_BYTES:
            raise ValueError(f"unknown dtype {name!r}; choose from auto, {', '.join(DTYPE_BYTES)}")
        chosen[component] = name
    return chosen
