"""Torch and diffusers still have each private name that we use, with the meaning we rely on."""

import datetime
import inspect
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry
from diffusers.hooks.hooks import BaseState, CacheContext, StateManager
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.utils import dummy_torch_and_scipy_objects
from torch.nn import BatchNorm1d, Linear, Sequential

from stages.runtime import private
from stages.runtime.progress import is_compiling


class Operators(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


def tiny_flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )


def test_a_modules_tables_hold_its_children_parameters_and_buffers():
    norm = BatchNorm1d(2)
    model = Sequential(norm)
    assert private.children_of(model) == {"0": norm}
    assert private.parameters_of(norm)["weight"] is norm.weight
    assert private.buffers_of(norm)["running_mean"] is norm.running_mean

    private.children_of(model)["0"] = other = Linear(2, 2)
    assert model[0] is other


def test_the_tables_are_named_in_the_order_children_parameters_buffers():
    norm = BatchNorm1d(2)
    getters = private.children_of, private.parameters_of, private.buffers_of
    for name, getter in zip(private.MODULE_TABLES, getters, strict=True):
        assert vars(norm)[name] is getter(norm)


def test_forward_hooks_can_be_listed():
    layer = Linear(2, 2)
    layer.register_forward_hook(print)
    assert list(private.forward_hooks_of(layer).values()) == [print]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: setattr(layer, "forward", print),
        lambda layer: layer.register_forward_pre_hook(print),
        HookRegistry.check_if_exists_or_initialize,
    ],
    ids=["forward", "pre-hook", "diffusers hook"],
)
def test_each_way_of_wrapping_a_module_shows_in_its_attributes(wrap):
    layer = Linear(2, 2)
    assert not any(map(vars(layer).get, private.WRAPPERS))
    wrap(layer)
    assert any(map(vars(layer).get, private.WRAPPERS))


def test_diffusers_keeps_its_hooks_in_a_registry_on_the_module():
    layer = Linear(2, 2)
    registry = HookRegistry.check_if_exists_or_initialize(layer)
    assert vars(layer)[private.HOOK_REGISTRY] is registry and registry.hooks == {}


def test_a_tensors_version_changes_when_it_is_written_to():
    tensor = torch.zeros(2)
    before = private.version_of(tensor)
    tensor.add(1)
    assert private.version_of(tensor) == before
    tensor.add_(1)
    assert private.version_of(tensor) != before


def test_an_operator_says_whether_it_writes_to_its_arguments():
    assert private.is_mutable(torch.ops.aten.add_.Tensor)
    assert not private.is_mutable(torch.ops.aten.add.Tensor)


def test_pytree_takes_a_models_output_apart_and_puts_it_together():
    output = diffusers.models.modeling_outputs.Transformer2DModelOutput(torch.ones(1))
    leaves, tree = private.pytree.tree_flatten({"output": output})
    assert leaves == [output.sample]
    assert type(private.pytree.tree_unflatten(leaves, tree)["output"]) is type(output)


def test_a_dispatch_mode_sees_a_scalar_being_read():
    tensor = torch.ones(())
    with Operators() as operators:
        tensor.item()
    assert operators.seen == [private.READ_SCALAR]


def test_an_unsafe_view_shares_memory_without_saying_so():
    tensor = torch.zeros(4)
    assert private.UNSAFE_VIEW(tensor, (2, 2)).data_ptr() == tensor.data_ptr()
    assert not private.UNSAFE_VIEW.is_view


def test_index_put_takes_its_indices_as_its_second_argument():
    tensor = torch.zeros(2)
    private.INDEX_PUT(tensor, [torch.tensor([1])], torch.ones(1))
    assert tensor.tolist() == [0, 1]


def test_dynamo_holds_its_lock_while_it_compiles():
    seen = []

    def backend(graph, _):
        seen.append(other_thread.submit(is_compiling).result())
        return graph

    with ThreadPoolExecutor(1) as other_thread:
        torch.compile(lambda tensor: tensor + 1, backend=backend)(torch.ones(1))
        assert seen == [True] and not other_thread.submit(is_compiling).result()


@pytest.mark.parametrize("cls", [diffusers.DiffusionPipeline, diffusers.ModularPipeline])
def test_a_pipeline_has_a_property_for_the_device_that_it_computes_on(cls):
    assert isinstance(getattr(cls, private.EXECUTION_DEVICE), property)


def test_some_pipeline_has_a_method_for_the_device_that_it_computes_on():
    assert inspect.isfunction(getattr(diffusers.Cosmos3OmniPipeline, private.GET_EXECUTION_DEVICE))


def test_a_pipeline_keeps_its_number_of_steps_in_an_attribute():
    pipeline = object.__new__(diffusers.StableDiffusionPipeline)
    vars(pipeline)[private.STEP_COUNT] = 7
    assert pipeline.num_timesteps == 7


def test_kontext_resizes_its_picture_unless_it_is_told_not_to():
    parameters = inspect.signature(diffusers.FluxKontextPipeline.__call__).parameters
    assert parameters[private.AUTO_RESIZE].default is True


def test_a_scheduler_keeps_its_config_in_one_attribute():
    scheduler = diffusers.DDIMScheduler()
    assert vars(scheduler)[private.CONFIG] is scheduler.config


@pytest.mark.parametrize("name", private.BLOCK_LISTS)
def test_a_denoiser_lists_the_class_names_of_its_blocks(name):
    model = tiny_flux()
    assert type(model.transformer_blocks[0]).__name__ in getattr(model, name)


def test_a_vae_encodes_through_an_inner_method():
    vae, moments = diffusers.AutoencoderKL(block_out_channels=(32,)), torch.zeros(1, 8, 2, 2)
    with mock.patch.object(vae, private.INNER_ENCODE, return_value=moments):
        assert vae.encode(torch.zeros(1, 3, 2, 2)).latent_dist.parameters is moments


def test_a_processor_that_can_take_an_attention_backend_has_an_attribute_for_it():
    assert hasattr(FluxAttnProcessor(), private.ATTENTION_BACKEND)
    model = tiny_flux()
    model.set_attention_backend("native")
    processor = model.transformer_blocks[0].attn.processor
    assert getattr(processor, private.ATTENTION_BACKEND) == AttentionBackendName.NATIVE


def test_a_guider_keeps_whether_it_is_enabled_in_an_attribute():
    guider = diffusers.ClassifierFreeGuidance()
    assert getattr(guider, private.GUIDER_ENABLED) is True and guider.num_conditions == 2
    setattr(guider, private.GUIDER_ENABLED, False)
    assert guider.num_conditions == 1


def test_a_step_caches_state_is_swapped_by_two_attributes():
    manager, other = StateManager(BaseState), StateManager(BaseState)
    manager.set_context(CacheContext("cond"))
    state = manager.get_state()
    for name in (private.CACHE_STATES, private.CACHE_CONTEXT):
        vars(other)[name] = vars(manager)[name]
    assert other.get_state() is state


def test_a_modular_pipeline_gives_its_own_blocks_and_not_a_copy():
    blocks = diffusers.FluxAutoBlocks()
    assert private.blocks_of(diffusers.FluxModularPipeline(blocks=blocks)) is blocks


def test_a_placeholder_names_its_missing_package_last():
    placeholder = dummy_torch_and_scipy_objects.LMSDiscreteScheduler
    assert private.missing_packages_of(placeholder)[-1] == "scipy"


def test_a_pipeline_class_names_its_components_and_not_its_settings():
    taken = private.components_taken(diffusers.StableDiffusionPipeline)
    assert {"unet", "vae", "scheduler"} <= set(taken) and "requires_safety_checker" not in taken


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_one_dnn_computes_a_linear_layer():
    layer, rows = Linear(4, 3).requires_grad_(False), torch.ones(2, 4)
    output = private.one_dnn_linear()(rows, layer.weight, layer.bias, "none", [], "")
    torch.testing.assert_close(output, layer(rows))


def test_operators_are_told_from_torchs_functions():
    assert isinstance(torch.ops.aten.sin, private.OPERATORS)
    assert isinstance(torch.ops.aten.sin.default, private.OPERATORS)
    assert not isinstance(torch.sin, private.OPERATORS)


def test_inductor_compiles_ahead_of_time_and_lets_an_operator_be_lowered():
    inductor = private.inductor()
    parameters = inspect.signature(inductor.aoti_compile_and_package).parameters
    assert {"package_path", "inductor_configs"} <= parameters.keys()
    assert torch.ops.aten.add.Tensor in inductor.lowering.lowerings
    assert callable(inductor.ir.TensorBox.create)
    assert callable(inductor.mkldnn_ir.LinearUnary.create)


def test_the_loader_of_compiled_code_accepts_our_arguments(tmp_path):
    # Arguments of other types would raise a `TypeError` before the file is looked for.
    with pytest.raises(RuntimeError, match=r"(?i)archive|file"):
        private.load_compiled(str(tmp_path / "missing.pt2"), -1)
    assert callable(torch._C._aoti.AOTIModelPackageLoader.run)


def test_a_wrapper_has_a_shape_and_no_memory_and_is_cast_by_one_operator():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op)
            return torch.zeros(2, 3, dtype=kwargs["dtype"])

    seen, wrapper = [], private.make_wrapper(Wrapper, (2, 3), dtype=torch.float32, device="cpu")

    assert wrapper.half().dtype == torch.float16 and seen == [private.TO_COPY]
    assert wrapper.shape == (2, 3) and not wrapper.data_ptr()


def test_a_model_names_the_modules_that_stay_in_float32():
    assert "time_embedder" in getattr(diffusers.WanTransformer3DModel, private.KEPT_IN_FLOAT32)


def test_gloo_takes_its_device_and_its_threads_from_the_options():
    gloo, timeout = torch.distributed.ProcessGroupGloo, datetime.timedelta(seconds=7)
    options = private.gloo_options(gloo.create_device(hostname="127.0.0.1"), timeout)

    taken = gloo(torch.distributed.HashStore(), 0, 1, options).options

    assert (len(taken._devices), taken._threads, taken._timeout) == (1, 1, timeout)
