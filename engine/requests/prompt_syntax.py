"""Reading a prompt as AUTOMATIC1111 does: weights, `BREAK`, and LoRAs in angle brackets."""

import itertools
import re
from dataclasses import dataclass, field

from engine.errors import invalid
from engine.requests.request import MAX_ADAPTERS, Choice, Request
from engine.validation import validated
from stages.recipe import WeightedPrompt

EMPHASIS = 1.1
"""Round brackets multiply a weight by this, and square ones divide it."""
MAX_WEIGHT = 100

_TAG = re.compile(r"<(\w+):([^<>]+)>")
_PIECE = re.compile(r"\\[()\[\]\\]?|[()\[\]]|:\s*+([+-]?[.\d]++)\s*+\)|[^\\()\[\]:]+|:")
_BREAK = re.compile(r"\bBREAK\b")
_LOOKS_LIKE_IT = re.compile(r"[^\d\s]:\s?-?\d*+\.?\d*+(?<=\d)\)|\(\(\w|<(lora|lyco):|\bBREAK\b")
_NOT_SERVED = {
    "prompt editing, as in [a:b:0.5], is": re.compile(r"\[[^\[\]]*:\s?\.?\d[.\d]{0,20}\]"),
    "alternating words, as in [a|b], are": re.compile(r"\[[^\[\]|]*+\|"),
    "AND is": re.compile(r"\bAND\b"),
}
_PROMPTS = ("prompt", "negative_prompt")


@dataclass(frozen=True)
class Wording:
    """What a request's prompts say. `request` has their plain text, and the LoRAs in them."""

    request: Request
    prompts: tuple[WeightedPrompt, ...] = ()
    warnings: list[str] = field(default_factory=list)
    original: Request | None = None
    """This is the request as it was written, if that differs."""


def read_prompts(request: Request) -> Wording:
    texts = {name: text for name in _PROMPTS if (text := getattr(request, name)) is not None}
    if request.prompt_syntax != "a1111":
        advice = (
            'was read as plain text; for weights, BREAK and <lora:…>, give prompt_syntax "a1111"'
        )
        told = [f"{name}: {advice}" for name, text in texts.items() if _LOOKS_LIKE_IT.search(text)]
        return Wording(request, (), told)

    loras, told, prompts = list(request.lora or ()), [], dict[str, WeightedPrompt]()
    for name, text in texts.items():
        for kind, values in _TAG.findall(text):
            if kind in ("lora", "lyco") and name == "prompt":
                loras.append(_lora(values))
            else:
                told.append(f"{name}: <{kind[:20]}:…> was left out, as it means nothing here")
            if len(loras) > MAX_ADAPTERS:
                raise invalid(name, f"a request can have at most {MAX_ADAPTERS} LoRAs")
        text = _TAG.sub("", text)
        unserved = (what for what, pattern in _NOT_SERVED.items() if pattern.search(text))
        told += (f"{name}: {what} not served, and was read as words" for what in unserved)
        prompt = parse_weights(name, text)
        # A worker tells the two prompts apart by their text.
        if any(other != prompt and other.text == prompt.text for other in prompts.values()):
            prompt = parse_weights(name, f"{text} ")
        prompts[name] = prompt
    plain = {name: prompt.text for name, prompt in prompts.items()}
    read = request.model_copy(update={**plain, "lora": loras or None})
    return Wording(read, tuple(prompts.values()), list(dict.fromkeys(told)), request)


def without_loras(prompt: str) -> str:
    return _TAG.sub(lambda tag: "" if tag[1] in ("lora", "lyco") else tag[0], prompt)


def parse_weights(field: str, text: str) -> WeightedPrompt:
    """A bracket that is never closed holds to the end, and one that closes nothing is text."""
    # Each pair of brackets has the pair of its kind around it, and a factor. The first is no pair.
    pairs: list[tuple[int, float]] = [(0, 1.0)]
    inside = {")": 0, "]": 0}
    pieces: list[tuple[str | None, int, int]] = []
    for piece in _PIECE.finditer(text):
        mark = piece[0]
        if mark in ("(", "["):
            closer, factor = (")", EMPHASIS) if mark == "(" else ("]", 1 / EMPHASIS)
            pairs.append((inside[closer], factor))
            inside[closer] = len(pairs) - 1
        elif mark[0] != "\\" and (pair := inside.get(mark[-1])):
            inside[mark[-1]] = outer = pairs[pair][0]
            pairs[pair] = (outer, _number(field, piece[1])) if piece[1] else pairs[pair]
        else:
            first, *others = [mark[1:]] if mark[0] == "\\" else _BREAK.split(mark)
            for words in (first, *(part for other in others for part in (None, other))):
                pieces.append((words, inside[")"], inside["]"]))

    weights = [1.0]
    for outer, factor in pairs[1:]:
        weights.append(weights[outer] * factor)
    sections: list[list[tuple[str, float]]] = [[]]
    for words, round_pair, square_pair in pieces:
        weight = weights[round_pair] * weights[square_pair]
        if words is None:
            sections.append([])
        elif not abs(weight) <= MAX_WEIGHT:
            raise invalid(field, f"a word's weight can be at most {MAX_WEIGHT}")
        elif words:
            sections[-1].append((words, weight))
    return WeightedPrompt(tuple(map(_merged, sections)))


def _merged(pieces: list[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    runs = itertools.groupby(pieces, key=lambda piece: piece[1])
    return tuple(("".join(words for words, _ in run), weight) for weight, run in runs)


def _lora(values: str) -> Choice:
    """The first number is the text encoders' scale, and the denoiser's too unless one follows."""
    name, *settings = values.split(":")
    numbers = [setting for setting in settings if "=" not in setting]
    given = dict(zip(("te", "unet"), numbers, strict=False))
    given |= dict(setting.split("=", 1) for setting in settings if "=" in setting)
    if len(numbers) > 2 or given.keys() - {"te", "unet"}:
        raise invalid("prompt", "a LoRA is written <lora:name:0.8>, or with te= and unet=")
    encoders = _number("prompt", given.get("te", "1"))
    denoiser = _number("prompt", given["unet"]) if "unet" in given else encoders
    fields = {"name": name, "scale": denoiser, "text_encoder_scale": encoders}
    [choice] = validated(Request, {"lora": fields}).lora or []
    return choice


def _number(field: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise invalid(field, f"the weight {text[:20]!r} is not a number") from None
