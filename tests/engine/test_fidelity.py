"""Mixed traffic over HTTP, against stock diffusers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.families import IMAGE_FAMILIES, arguments
from tests.serving import FUSED, assert_error, serving, until

# Starting a process is most of a test's time. `tests/stages` takes every family apart, and
# `test_tasks.py` serves SDXL from three processes.
POOLS = {
    "flux": ("--denoisers", 2),
    "sdxl": ("--encoders", 0),
    "qwen_image": ("--decoders", 0),
}


MARKS = dict.fromkeys(("sd", "sdxl", "sd3", "pixart", "z_image", "pag"), pytest.mark.thorough)
MARKS["qwen_image"] = pytest.mark.thorough


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=MARKS.get(f, ())) for f in IMAGE_FAMILIES]
)
def test_32_concurrent_mixed_requests_each_match_stock(checkpoint, family):
    folder, rng = checkpoint(family), random.Random(family)
    scale = "true_cfg_scale" if family == "qwen_image" else "guidance_scale"
    requests = [
        arguments(
            family,
            prompt=f"a photo of {number * 3} cats",
            num_inference_steps=rng.choice([4, 12, 30]),
            width=rng.choice([32, 48]),
            **{scale: rng.choice([0, 2.0, 5.0])},
        )
        for number in range(32)
    ]
    extras = [{"pag_scale": rng.choice([0, 3.0])} if family == "pag" else {} for _ in requests]

    with serving(
        "--model", folder, "--batch-tokens", 10**6, *POOLS.get(family, FUSED), ray=family in POOLS
    ) as client:

        def ask(number):
            fields = {**requests[number], "pipeline_args": extras[number]}
            return client.generate(**fields, seed=10 * number, n=3 if number == 5 else 1)

        with ThreadPoolExecutor(32) as threads:
            jobs = list(threads.map(ask, range(32)))

        assert client.json("/status")["models"][0]["split"]
        for request, extra, job in zip(requests, extras, jobs, strict=True):
            for output in job["outputs"]:
                client.assert_stock(output, folder, {**request, **extra})


def test_a_pipeline_that_cannot_be_cut_is_served_whole(checkpoint):
    folder, request = checkpoint("averages_its_steps"), {"prompt": "a cat"}

    with serving("--model", folder, "--trust-remote-code") as client:
        outputs = client.generate(**request, n=3)["outputs"]

        assert "runs whole, because skipping to its last step" in client.server.banner
        assert "changes the result" in client.json("/status")["models"][0]["why_not_split"]
        assert "cut short" in client.generate(prompt="a cat " * 99)["warnings"][0]
        [worker] = client.workers()
        assert (worker["slots"], worker["components"]) == (1, ["text_encoder", "unet", "vae"])
        for output in outputs:
            client.assert_stock(output, folder, request)


def test_a_request_that_raises_fails_alone(checkpoint):
    folder = checkpoint("obeys_the_prompt")
    neighbour = {"prompt": "a cat", "num_inference_steps": 400}

    with serving(
        "--model", folder, "--trust-remote-code", "--batch-tokens", 10**6, ray=True
    ) as client:
        pids = [worker["pid"] for worker in client.workers()]
        job = client.submit(**neighbour)
        client.reached(job, "running")
        for prompt, code, says in [
            ("raise", "generation_failed", "ZeroDivisionError"),
            ("nan", "generation_failed", "NaN"),
            ("greedy", "out_of_memory", "memory"),
        ]:
            answer = client.post("/generate", json={"prompt": prompt, "n": 2})
            assert says in assert_error(answer, 500, code)

        client.assert_stock(client.ended(job)["outputs"][0], folder, neighbour)
        assert [worker["pid"] for worker in client.workers()] == pids
        until(lambda: not any(worker["active"] for worker in client.workers()))
