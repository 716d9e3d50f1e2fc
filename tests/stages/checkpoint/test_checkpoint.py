import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import Checkpoint
from stages.checkpoint.components import FileChoice
from stages.errors import CheckpointError
from stages.model.loading import _pipeline_class, choose_dtypes
from stages.options import Options
from tests.families import arguments, assert_matches, stock, stock_pipeline


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("sd"), tmp_path / "model")


def through_stages(folder, request, **options):
    work = Encoder(folder, **options).encode(request, seed=3)
    return Decoder(folder, **options).decode(*Denoiser(folder, **options).denoise([work]))


def edit_index(folder, **entries):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | entries))


def test_a_stage_does_not_open_another_stages_weights(folder, monkeypatch):
    found = Checkpoint.find(folder)
    monkeypatch.setattr(Checkpoint, "find", lambda *_, **__: found)
    for name in ("text_encoder", "vae"):
        next((folder / name).glob("*.safetensors")).unlink()

    assert list(Denoiser(folder).weights) == ["unet"]


def test_a_component_can_have_a_dtype_of_its_own(checkpoint):
    modules = Decoder(
        checkpoint("wan"), dtype="bfloat16,vae=float32"
    ).runner.model.interceptors.modules

    assert modules["vae"].dtype == torch.float32
    assert modules["transformer"].dtype == torch.bfloat16


def test_pickled_weights_are_refused_and_with_the_flag_give_stocks_picture(folder, checkpoint):
    for name, pickled in [("unet", "diffusion_pytorch_model"), ("text_encoder", "pytorch_model")]:
        [file] = (folder / name).glob("*.safetensors")
        torch.save(load_file(file), folder / name / f"{pickled}.bin")
        file.unlink()

    with pytest.raises(CheckpointError, match=r"no safetensors.*could run code.*--allow-pickle"):
        Checkpoint.find(folder)
    array = through_stages(folder, arguments("sd"), allow_pickle=True)

    assert_matches(array, stock(checkpoint("sd"), arguments("sd"), 3))
    found = Checkpoint.find(folder, files=FileChoice(allow_pickle=True))
    assert found.on_this_machine() == found
    true_count = stock_pipeline(checkpoint("sd")).unet.num_parameters()
    assert true_count <= found.components["unet"].parameters < 1.2 * true_count


class Planted:
    """Unpickling it makes a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_a_pickle_that_is_allowed_still_runs_no_code(folder, tmp_path):
    (folder / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    torch.save({"x": Planted(tmp_path / "ran")}, folder / "unet" / "diffusion_pytorch_model.bin")

    with pytest.raises(OSError, match="Unable to load weights"):
        Denoiser(folder, allow_pickle=True)
    assert not (tmp_path / "ran").exists()


def test_components_may_lie_beside_the_index(checkpoint, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    for file in checkpoint("ddpm").rglob("*.*"):
        shutil.copy(file, flat)

    assert Checkpoint.find(flat).components == Checkpoint.find(checkpoint("ddpm")).components
    assert_matches(through_stages(flat, arguments("ddpm")), stock(flat, arguments("ddpm"), 3))


@pytest.mark.thorough
def test_a_listed_component_needs_no_folder_if_stock_never_loads_it(folder, checkpoint):
    edit_index(folder, prior=["diffusers", "PriorTransformer"])
    assert_matches(through_stages(folder, arguments("sd")), stock(folder, arguments("sd"), 3))

    # This pipeline makes its own scheduler, and saves none.
    shutil.rmtree(folder / "scheduler")
    edit_index(folder, _class_name="LongCatAudioDiTPipeline")
    assert "scheduler" in Checkpoint.find(folder).components


def test_a_component_that_the_pipeline_ignores_is_not_loaded(folder):
    shutil.copytree(folder / "text_encoder", folder / "text_encoder_9")
    edit_index(folder, text_encoder_9=["transformers", "CLIPTextModel"])

    assert list(Encoder(folder).weights) == ["text_encoder", "vae"]


def test_a_pipeline_that_this_diffusers_lacks_is_named(folder):
    edit_index(folder, _class_name="FuturePipeline")

    with pytest.raises(CheckpointError, match="has no FuturePipeline; the model may need a newer"):
        Denoiser(folder)


def test_an_incomplete_download_is_named(folder):
    weights = folder / "vae" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])

    with pytest.raises(CheckpointError, match=r"vae/diffusion_pytorch_model\S+ is damaged"):
        Checkpoint.find(folder)


def test_a_missing_component_is_named(folder):
    shutil.rmtree(folder / "unet")

    with pytest.raises(CheckpointError, match="unet is missing"):
        Checkpoint.find(folder)


def test_a_models_own_code_runs_only_when_allowed(checkpoint):
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        Denoiser(checkpoint("plain"))


def test_another_machines_copy_must_be_there_and_be_the_same_model(folder, checkpoint):
    found = Checkpoint.find(folder)
    assert found.on_this_machine() == found

    shutil.rmtree(folder)
    with pytest.raises(CheckpointError, match="has no model at"):
        found.on_this_machine()
    shutil.copytree(checkpoint("sdxl"), folder)
    with pytest.raises(CheckpointError, match="has another model at"):
        found.on_this_machine()


@pytest.mark.parametrize("dtype", ["auto", "vae=float32", "auto,vae=float32,unet=auto"])
def test_an_encoder_on_a_cpu_takes_the_denoisers_automatic_dtype(checkpoint, dtype):
    options = Options(dtype=dtype, best_dtype="bfloat16")

    dtypes = choose_dtypes(Checkpoint.find(checkpoint("flux")), options, torch.device("cpu"))

    assert {dtypes[name] for name in ("text_encoder", "transformer")} == {"bfloat16"}
    assert dtypes["vae"] == ("float32" if "vae" in dtype else "bfloat16")


@pytest.mark.parametrize(
    ("family", "denoiser", "vae"),
    [
        ("flux", "bfloat16", "bfloat16"),
        ("qwen_image", "bfloat16", "bfloat16"),
        ("wan", "bfloat16", "float32"),
        ("sdxl", "float16", "float16"),
        ("ddpm", "float32", None),
    ],
)
def test_on_a_gpu_the_dtypes_are_those_of_diffusers_own_examples(checkpoint, family, denoiser, vae):
    found = Checkpoint.find(checkpoint(family))

    dtypes = choose_dtypes(found, Options(best_dtype="bfloat16"), torch.device("cpu"))

    assert (dtypes[found.weighted("denoiser")[0]], dtypes.get("vae")) == (denoiser, vae)


@pytest.mark.parametrize(
    ("present", "choice", "loaded"),
    [
        ([None, "fp16", "non_ema"], {}, None),
        ([None, "fp16", "bf16"], {"on_gpu": True}, "fp16"),
        ([None, "fp16", "bf16"], {"dtype": "bfloat16"}, "bf16"),
        ([None, "fp16"], {"on_gpu": True, "dtype": "float32"}, None),
        ([None, "fp16"], {"on_gpu": True, "variant": "none"}, None),
        ([None, "non_ema"], {"variant": "non_ema"}, "non_ema"),
        (["non_ema", "fp16"], {}, "fp16"),
        (["ema"], {}, "ema"),
    ],
)
def test_the_variant_is_the_one_asked_for_or_the_best_for_the_dtype(
    folder, present, choice, loaded
):
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet")
    shutil.rmtree(folder / "unet")
    for variant in present:
        unet.save_pretrained(folder / "unet", variant=variant)

    found = Checkpoint.find(folder, files=FileChoice(**choice))

    assert (found.components["unet"].variant, found.components["vae"].variant) == (loaded, None)
    assert found.on_this_machine() == found


def test_a_variant_that_is_absent_or_unclear_names_those_that_there_are(folder):
    weights = folder / "unet" / "diffusion_pytorch_model.safetensors"
    shutil.copy(weights, weights.with_suffix(".ema.safetensors"))
    weights.rename(weights.with_suffix(".non_ema.safetensors"))

    with pytest.raises(CheckpointError, match="variants ema, non_ema; choose with --variant"):
        Checkpoint.find(folder)
    with pytest.raises(CheckpointError, match="no 'fp16' files, only ema, non_ema, none"):
        Checkpoint.find(folder, files=FileChoice("fp16"))


def test_where_a_component_is_both_whole_and_in_shards_each_library_has_its_way(folder):
    pipeline = stock_pipeline(folder)
    for name in ("unet", "text_encoder"):
        [whole] = (folder / name).glob("*.safetensors")
        other = {key: weight * 1.1 for key, weight in load_file(whole).items()}
        getattr(pipeline, name).save_pretrained(folder / name, max_shard_size="20KB")
        save_file(other, whole, {"format": "pt"})

    parts = Checkpoint.find(folder).components

    assert parts["unet"].parameters == pipeline.unet.num_parameters()
    assert len(parts["unet"].files) > 1 and parts["text_encoder"].files == ("model.safetensors",)


def test_weights_under_another_name_are_named(folder):
    next((folder / "unet").glob("*.safetensors")).rename(folder / "unet" / "tuned.safetensors")

    with pytest.raises(CheckpointError, match=r"has tuned\.safetensors, but no weights under"):
        Checkpoint.find(folder)


def test_a_clone_without_git_lfs_says_so(folder):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    (folder / "text_encoder" / "model.safetensors").write_text(pointer)

    with pytest.raises(CheckpointError, match=r"text_encoder/model.safetensors.*git lfs pull"):
        Checkpoint.find(folder)


def test_a_missing_shard_or_index_is_named(folder):
    autoencoder = stock_pipeline(folder).vae
    shutil.rmtree(folder / "vae")
    autoencoder.save_pretrained(folder / "vae", max_shard_size="100KB")
    min((folder / "vae").glob("*.safetensors")).unlink()

    with pytest.raises(CheckpointError, match=r"model-00001-of-00002.safetensors is missing"):
        Checkpoint.find(folder)
    next((folder / "vae").glob("*.index.json")).unlink()
    with pytest.raises(CheckpointError, match=r"has shards, but not the \.index\.json"):
        Checkpoint.find(folder)


def test_a_copy_of_a_modular_checkpoint_uses_its_own_components(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint("anima"), tmp_path / "copy")

    found = Checkpoint.find(copy)

    assert found.modular and found.weighted("encoder") == ["text_conditioner", "text_encoder"]
    assert {part.folder.parent for part in found.components.values()} == {copy}


def test_a_checkpoint_with_both_indexes_uses_its_standard_pipeline(folder, checkpoint):
    shutil.copy(checkpoint("anima") / "modular_model_index.json", folder)

    found = Checkpoint.find(folder)

    assert (found.pipeline, found.modular) == ("StableDiffusionPipeline", False)


def test_models_whose_own_code_is_loaded_at_once_each_get_their_own(checkpoint, tmp_path):
    def loaded(name):
        folder = shutil.copytree(checkpoint("averages_its_steps"), tmp_path / name)
        with (folder / "averages_its_steps.py").open("a") as code:
            code.write(f"\nOddPipeline.owner = {name!r}\n")
        found = Checkpoint.find(folder, trust_remote_code=True)
        return {_pipeline_class(found).owner for _ in range(50)}

    checkpoint("averages_its_steps")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(loaded, "abcd")) == [{"a"}, {"b"}, {"c"}, {"d"}]
