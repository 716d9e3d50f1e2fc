"""Stand-ins for the tiny tokenizers and encoders that diffusers' tests download.

Each is saved in a folder that has its hub id as a relative path, and `from_pretrained` prefers a
folder. So the survey needs no network, and every machine gets the same weights.
"""

import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.harness.models import clip_tokenizer, t5_tokenizer

_TESTING = "hf-internal-testing/"
_LAYERS = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 4}
_TEXT = {**_LAYERS, "num_hidden_layers": 2, "vocab_size": 300}
_T5 = {"vocab_size": 300, "d_model": 32, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 4}
_VISION = {**_LAYERS, "num_hidden_layers": 2, "image_size": 30, "patch_size": 2}
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for c in m.content %}{{ c.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
)


def write(folder: Path) -> None:
    for names, parts in _stand_ins().items():
        for name in names.split():
            for part in parts:
                part.save_pretrained(folder / (name if "/" in name else _TESTING + name))


def _stand_ins() -> dict[str, list[Any]]:
    torch.manual_seed(0)
    t, t5, bytewise = transformers, t5_tokenizer(), _byte_tokenizer()
    t5.model_max_length = 512
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += (f"##{letter}" for letter in string.ascii_lowercase)
    bert = t.BertTokenizer(vocab=_numbered(words), model_max_length=512)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<eos>", "<bos>", "▁", *string.printable]
    gemma = t.GemmaTokenizer(vocab=_numbered(pieces), merges=[], model_max_length=512)
    llama = t.LlamaTokenizer(vocab=_numbered(pieces), merges=[], pad_token="<pad>")
    roberta = t.RobertaTokenizer(
        vocab=_numbered([*pieces[:5], *sorted(ByteLevel.alphabet())]),
        merges=[],
    )
    scored = [(piece, -1.0) for piece in pieces]
    gemma3 = t.Gemma3Config(
        text_config={**_TEXT, "num_key_value_heads": 2, "head_dim": 8},
        vision_config=_VISION,
        mm_tokens_per_image=9,
    )
    return {
        "tiny-random-clip": [clip_tokenizer()],
        "tiny-random-t5 tiny-random-T5Model tiny-random-T5ForConditionalGeneration": [
            t5,
            t.T5EncoderModel(t.T5Config(**_T5)),
        ],
        "tiny-random-umt5": [t5, t.UMT5EncoderModel(t.UMT5Config(**_T5))],
        "tiny-random-Qwen2VLForConditionalGeneration Qwen/Qwen3-Embedding-0.6B": [bytewise],
        "dummy-gemma": [gemma],
        "tiny-gemma3": [gemma, t.Gemma3ForConditionalGeneration(gemma3)],
        "tiny-random-Gemma3ForCausalLM": [gemma],
        "tiny-random-BertModel": [bert, t.BertModel(t.BertConfig(**_TEXT))],
        "tiny-random-roberta": [roberta],
        "tiny-random-ClapModel": [t.ClapFeatureExtractor()],
        "YiYiXu/tiny-random-mclip-base": [t.XLMRobertaTokenizer(vocab=scored)],
        "llama-tokenizer finetrainers/dummy-hunyaunvideo/tokenizer": [llama],
        "THUDM/glm-4-9b-chat": [bytewise],
        "tiny-random-LlamaForCausalLM": [
            llama,
            t.LlamaForCausalLM(t.LlamaConfig(**_TEXT | {"hidden_size": 16})),
        ],
        "tiny-random-SiglipVisionModel": [
            t.SiglipImageProcessorPil(),
            t.SiglipVisionModel(t.SiglipVisionConfig(**_VISION)),
        ],
        "tiny-random-DPTForDepthEstimation": [t.DPTImageProcessorPil(size=32)],
    }


def _byte_tokenizer() -> Any:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = _numbered([*sorted(ByteLevel.alphabet()), *special])
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special[1:])
    tokenizer.chat_template = _CHAT
    return tokenizer


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
