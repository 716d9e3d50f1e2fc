import json

import pytest
from transformers import CLIPTextModel

from stages.checkpoint import DECODER, ENCODER, Checkpoint
from stages.digests import digests
from tests.tuning import fine_tune


def differing(first, second):
    ours, theirs = (digests(Checkpoint.find(f), {ENCODER, DECODER}) for f in (first, second))
    return {name for name in ours if ours[name] != theirs[name]}


def test_a_component_that_is_saved_again_in_shards_elsewhere_is_the_same(checkpoint, tmp_path):
    copy = fine_tune(checkpoint("sd"), tmp_path / "copy", "unet")
    encoder = CLIPTextModel.from_pretrained(checkpoint("sd") / "text_encoder")
    (copy / "text_encoder" / "model.safetensors").unlink()
    encoder.save_pretrained(copy / "text_encoder", max_shard_size="10KB")

    assert len(list((copy / "text_encoder").glob("*.safetensors"))) > 1
    assert differing(checkpoint("sd"), copy) == set()


@pytest.mark.parametrize("component", ["text_encoder", "vae"])
def test_other_weights_make_another_component(component, checkpoint, tmp_path):
    tuned = fine_tune(checkpoint("sd"), tmp_path / "tuned", component)

    assert differing(checkpoint("sd"), tuned) == {component}


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("vae/config.json", {"scaling_factor": 3}),
        ("tokenizer/tokenizer_config.json", {"padding_side": "left"}),
        ("tokenizer/tokenizer.json", {"normalizer": {"type": "NFD"}}),
    ],
)
def test_another_config_or_tokenizer_does_too(file, change, checkpoint, tmp_path):
    copy = fine_tune(checkpoint("sd"), tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | change))

    assert differing(checkpoint("sd"), copy) == {file.partition("/")[0]}
