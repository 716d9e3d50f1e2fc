"""The driver and the libraries: what they are, and whether their failures are told apart."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import Bench
from stages.errors import CheckpointError, one_line
from stages.runtime.devices import best_dtype, release_memory, runtime
from stages.runtime.faults import is_out_of_memory, poisons_device

_CHOOSE_A_GPU = "from stages.runtime.devices import choose_device; choose_device('gpu')"


def driver(bench: Bench) -> None:
    """Also that a worker which is given a GPU that torch cannot see says so."""
    bench.note(**{name: metadata.version(name) for name in ("torch", "diffusers", "transformers")})
    try:
        device = bench.device
    except CheckpointError:
        bench.note(stops_all=True)
        raise
    bench.note(cuda=torch.version.cuda, best_dtype=best_dtype(device), device=str(device))
    if device.type != "cpu":
        free, total = runtime(device).mem_get_info(device)
        bench.note(device=runtime(device).get_device_name(device), bytes=total, free_bytes=free)
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", _CHOOSE_A_GPU], env=hidden, capture_output=True)
    refusal = done.stderr.decode().strip().rpartition("\n")[2]
    bench.note(refusal=refusal)
    bench.expect("--device cpu" in refusal, "a GPU that is of no use is not refused")


def hub_kernels(bench: Bench) -> None:
    """An encoder whose layers transformers would swap for downloaded ones loads offline."""
    config = transformers.Qwen3Config(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3Model(config).save_pretrained(folder)
        model = transformers.Qwen3Model.from_pretrained(folder, device_map={"": bench.device})
    output = model(torch.arange(8, device=bench.device)[None])[0]
    bench.expect(output.isfinite().all(), "the encoder gives NaN")
    bench.expect(not getattr(model, "use_kernels", False), "it uses kernels from the hub")


def errors(bench: Bench) -> None:
    """Each is provoked for real. The last leaves this process unable to compute."""
    bench.require("cuda")
    empty = functools.partial(torch.empty, device=bench.device, dtype=torch.float16)

    def judge(name: str, provoke: Callable[[], Any], expected: str, sure: bool = True) -> None:
        verdict, text = "no error", None
        try:
            provoke()
            torch.cuda.synchronize()
        except RuntimeError as error:
            grave = "poison" if poisons_device(error) else "harmless"
            verdict, text = "memory" if is_out_of_memory(error) else grave, one_line(error)
        bench.note(**{name: {"verdict": verdict, "error": text}})
        bench.expect(verdict == expected or not (sure or text), f"{name} counts as {verdict}")

    def convolve_on_a_full_card() -> None:
        x, weight = empty(1, 256, 1024, 1024), empty(256, 256, 3, 3)
        # There is room for the output, and for little else.
        ballast = empty((torch.cuda.mem_get_info()[0] - x.nbytes - 2**25) // 2)
        torch.nn.functional.conv2d(x, weight, padding=1)
        del ballast

    def attend_with_too_many_rows() -> None:
        x = empty(70_000, 1, 8, 16)
        torch.nn.functional.scaled_dot_product_attention(x, x, x)

    judge("too_large", lambda: empty(torch.cuda.mem_get_info()[1]), "memory")
    judge("full_card", convolve_on_a_full_card, "memory", sure=False)
    release_memory(bench.device)
    judge("bad_launch", attend_with_too_many_rows, "harmless", sure=False)
    judge("bad_index", lambda: empty(4)[torch.tensor([9], device=bench.device)], "poison")
