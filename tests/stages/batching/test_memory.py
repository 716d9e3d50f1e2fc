"""Running out of memory, and errors that a device does not get over."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.runtime.faults import is_out_of_memory, poisons_device
from tests.families import arguments, assert_matches, stock


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("flux")


@pytest.fixture
def works(folder):
    encoder = Encoder(folder)
    return [encoder.encode(arguments("flux", guidance_scale=n), n) for n in range(8)]


def denoiser_with(folder, works, hook):
    denoiser = Denoiser(folder, batch_tokens=10**6)
    denoiser.denoise(works[:1])
    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    transformer.register_forward_pre_hook(lambda _, __, inputs: hook(inputs), with_kwargs=True)
    return denoiser


def run_all(runner, works):
    runs = [runner.start(work) for work in works]
    while runner.waiting:
        runner.advance()
    return runs


@pytest.mark.parametrize(("room", "batch", "failures"), [(5, 4, 1), (2, 2, 3), (1, 1, 1)])
def test_a_batch_that_does_not_fit_is_halved_and_not_tried_again(
    folder, works, room, batch, failures
):
    refused = []

    def refuse(inputs):
        if len(inputs["hidden_states"]) > room:
            refused.append(None)
            raise torch.OutOfMemoryError("no room")

    denoiser = denoiser_with(folder, works, refuse)

    done = denoiser.denoise(works)

    assert (max(denoiser.runner.batcher.batch_sizes), len(refused)) == (batch, failures)
    expected = stock(folder, arguments("flux", guidance_scale=7), 7)
    assert_matches(Decoder(folder).decode(done[7]), expected)


@pytest.mark.parametrize("greedy", [0, 5])
def test_one_greedy_sample_fails_alone_frees_its_memory_and_lowers_no_limit(folder, works, greedy):
    activations = []

    def refuse(inputs):
        if (inputs["guidance"] == greedy).any():
            held = torch.ones(1)
            activations.append(weakref.ref(held))
            raise torch.OutOfMemoryError("no room")

    runner = denoiser_with(folder, works, refuse).runner
    gc.disable()
    try:
        runs = run_all(runner, works)
        assert activations and not any(tensor() for tensor in activations)
    finally:
        gc.enable()

    assert [number for number, run in enumerate(runs) if run.error] == [greedy]
    assert runner.batcher.batch_tokens == 10**6 and runner.batcher.batch_sizes[7] >= 11


def test_nothing_more_is_tried_on_a_poisoned_device(folder, works):
    calls = []

    def poison(_):
        calls.append(None)
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(RuntimeError, match="device-side"):
        run_all(denoiser_with(folder, works, poison).runner, works)

    assert len(calls) == 1


@pytest.mark.parametrize(
    ("error", "memory", "poison"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), True, False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True, False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), True, False),
        (torch.AcceleratorError("CUDA error: out of memory"), True, False),
        (torch.AcceleratorError("unspecified launch failure"), False, True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), False, False),
        (torch.AcceleratorError("CUDA error: invalid configuration argument"), False, False),
        (RuntimeError("FIND was unable to find an engine to execute this"), True, False),
        (ValueError("CUDA error: out of memory is not a valid prompt"), False, False),
        (RuntimeError("unknown option 'CUDA error'"), False, False),
    ],
)
def test_errors_are_told_apart(error, memory, poison):
    assert (is_out_of_memory(error), poisons_device(error)) == (memory, poison)


def test_tiles_shrink_until_they_fit_and_the_next_image_is_whole_again(folder, works):
    [work], decoder = Denoiser(folder).denoise(works[:1]), Decoder(folder)
    sides, room = [], 8

    def refuse(_, inputs):
        sides.append(inputs[0].shape[-1])
        if sides[-1] > room:
            raise torch.OutOfMemoryError("no room")

    decoder.runner.model.interceptors.modules["vae"].decoder.register_forward_pre_hook(refuse)
    expected = stock(folder, arguments("flux", guidance_scale=0), 0)

    assert decoder.decode(work).shape == expected.shape
    assert sides[:3] == [16, 16, 8]
    room = 1
    with pytest.raises(torch.OutOfMemoryError):
        decoder.decode(work)
    room = 16
    assert_matches(decoder.decode(work), expected)
    sides.clear()
    decoder.decode(replace(work, memory_kills=2))
    assert max(sides) == 8
