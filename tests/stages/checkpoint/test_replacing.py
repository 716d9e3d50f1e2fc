"""Components that come from elsewhere."""

import shutil

import diffusers
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from benchmarks.harness.models import t5, vae
from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import DECODER, ENCODER, Checkpoint
from stages.checkpoint.digests import ComponentKeys
from stages.checkpoint.replacing import Source
from stages.errors import CheckpointError
from tests.adapting import stock_with
from tests.architectures import parts, single_files
from tests.families import arguments, assert_matches, stock, stock_pipeline
from tests.tuning import fine_tune

pytestmark = pytest.mark.usefixtures("conversions")


def find(model, base=None, **sources):
    replaced = {name: Source(str(source)) for name, source in sources.items()}
    return Checkpoint.find(model, base=base, replaced=replaced)


def served(model, request, **components):
    encoder, denoiser, decoder = (
        stage(model, components=components) for stage in (Encoder, Denoiser, Decoder)
    )
    return decoder.decode(*denoiser.denoise([encoder.encode(request, 3)]))


def test_components_come_from_a_folder_the_hub_and_a_file(checkpoint, tmp_path, hub):
    base, request = checkpoint("flux"), arguments("flux", num_inference_steps=3)
    names = ["vae", "transformer", "text_encoder", "text_encoder_2"]
    tuned = fine_tune(base, tmp_path / "tuned", *names)
    hub.publish("owner/base", base)
    hub.publish("owner/tuned", tuned)
    hub.publish("owner/vae", tuned / "vae")
    sources = {
        "vae": "owner/vae",
        "transformer": "owner/tuned/transformer",
        "text_encoder": tuned,
        "text_encoder_2": tuned / "text_encoder_2" / "model.safetensors",
    }

    assert_matches(served("owner/base", request, **sources), stock(tuned, request, 3))
    assert len([name for name in hub.downloads if name.endswith(".safetensors")]) == 2

    found = find("owner/base", **sources)
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.publish("owner/vae", base / "vae")
    again = found.on_this_machine()
    assert again == found and again.components["vae"].folder == found.components["vae"].folder


def test_each_component_can_come_from_a_file_of_a_whole_model(checkpoint, tmp_path):
    torch.manual_seed(1)
    (pipeline, tensors), file = single_files.sd(), tmp_path / "sd.safetensors"
    pipeline.save_pretrained(tmp_path / "same")
    save_file(tensors, file)
    request = arguments("sd", num_inference_steps=3)

    array = served(checkpoint("sd"), request, unet=file, vae=file, text_encoder=file)

    assert_matches(array, stock(tmp_path / "same", request, 3))


def test_a_vae_can_be_of_another_class(checkpoint, tmp_path):
    tiny = diffusers.AutoencoderTiny(
        encoder_block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
    )
    tiny.save_pretrained(tmp_path)
    folder, request = checkpoint("sd"), arguments("sd", num_inference_steps=3)

    array = served(folder, request, vae=tmp_path)

    assert abs(array - stock_with(folder, request, 3, vae=tiny)).max() < 1e-4 < array.std()


def test_a_single_file_borrows_no_weights_that_are_replaced(tmp_path, hub):
    pipeline, tensors = single_files.sd()
    pipeline.save_pretrained(base := tmp_path / "base")
    hub.publish("owner/base", base)
    save_file(
        {n: t for n, t in tensors.items() if n.startswith("model.")}, tmp_path / "a.safetensors"
    )

    find(tmp_path / "a.safetensors", "owner/base", text_encoder=base)
    assert not [name for name in hub.downloads if "text_encoder/model" in name]

    assert (
        find(tmp_path / "a.safetensors", "owner/base").components["text_encoder"].paths[0].exists()
    )


def test_models_that_then_have_a_component_in_common_share_it(checkpoint, tmp_path):
    base = checkpoint("sd")
    one, other = (fine_tune(base, tmp_path / f"{n}", "vae", "text_encoder", seed=n) for n in (0, 1))
    file, keys = base / "vae" / "diffusion_pytorch_model.safetensors", ComponentKeys()

    first, second = (keys.of(find(m, vae=file), [ENCODER, DECODER]) for m in (one, other))

    assert first["vae"] == second["vae"] == keys.of(find(base), [DECODER])["vae"]
    assert first["text_encoder"] != second["text_encoder"]


def test_a_component_that_does_not_suit_says_why(checkpoint, tmp_path):
    flux, sd = checkpoint("flux"), checkpoint("sd")
    vae((8, 16), 8).save_pretrained(tmp_path / "wide_vae")
    t5(64, 1).save_pretrained(tmp_path / "wide_t5")
    deeper = diffusers.FluxTransformer2DModel(**parts.FLUX_TRANSFORMER | {"num_layers": 5})
    deeper.save_pretrained(tmp_path / "deeper")
    file = "diffusion_pytorch_model.safetensors"
    save_file(stock_pipeline(flux).vae.state_dict(), tmp_path / "cut.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "cut.safetensors").read_bytes()[:-9])

    for name, source, says in [
        ("unet", sd, "the model has only .*transformer"),
        ("scheduler", sd, "only a component with weights"),
        ("vae", tmp_path / "nowhere", "not found"),
        ("transformer", sd, "has no config.json, and no transformer/config.json"),
        ("transformer", sd / "unet", "another architecture: it is UNet2DConditionModel"),
        ("transformer", sd / "unet" / file, "another architecture"),
        ("transformer", tmp_path / "deeper" / file, "another architecture.* no place for its"),
        ("vae", tmp_path / "wide_vae", "its latent_channels is 8, not 4"),
        ("vae", tmp_path / "wide_vae" / file, "another architecture.* has another shape"),
        ("vae", tmp_path / "cut.safetensors", "damaged or incomplete"),
        ("text_encoder_2", tmp_path / "wide_t5", "its d_model is 64"),
        ("text_encoder_2", flux / "text_encoder", "it is clip_text_model, not t5"),
        ("text_encoder_2", flux / "text_encoder" / "model.safetensors", "the file lacks"),
    ]:
        with pytest.raises(CheckpointError, match=f"--component {name}: .*{says}"):
            find(flux, **{name: source})
