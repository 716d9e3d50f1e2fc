"""`auto` takes the fastest attention backend that is there and gives the right result."""

import pytest
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from stages import Denoiser
from tests.families import arguments
from tests.stages.batching.test_batching import assert_all_match, denoise


@pytest.mark.parametrize(
    ("error", "expected"),
    [(0, "_native_cudnn"), (0.1, "_native_efficient"), (None, "_native_efficient")],
)
def test_the_fastest_is_taken_unless_it_is_wrong_or_raises(
    checkpoint, monkeypatch, error, expected
):
    backends, clock = _AttentionBackendRegistry._backends, [0.0]
    native = backends[AttentionBackendName.NATIVE]

    def taking(seconds, error=0):
        def attend(query, key, value, **_):
            clock[0] += seconds
            return native(query, key, value) * (1 + error)

        return attend

    made = {"native": 3, "_native_flash": 4, "_native_efficient": 2}
    for name, backend in (
        {n: taking(s) for n, s in made.items()} | {"_native_cudnn": taking(1, error)}
    ).items():
        monkeypatch.setitem(backends, AttentionBackendName(name), backend)
    monkeypatch.setattr("time.thread_time", lambda: clock[0])
    folder, requests = checkpoint("flux"), [arguments("flux")] * 2
    denoiser = Denoiser(folder, attention_backend="auto", batch_tokens=10**6)

    works = denoise(folder, requests, denoiser)

    assert set(denoiser.runner.model.attention.chosen.values()) == {expected}
    assert_all_match(folder, requests, works)
