import pytest

from tests.serving import ENDLESS_STEPS, serving

KEY, OTHER_KEY = "studio", "stranger"
MODELS = {"wan": "wan", "vace": "wan_vace", "ends": "wan_ends", "ltx2": "ltx2_with_sound"}
MODELS |= {"stable": "stable_audio_open", "ace": "ace", "ldm": "audio_ldm"}


@pytest.fixture(scope="package")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="package")
def client(checkpoint, state):
    flags = [f"--model={name}={checkpoint(family)}" for name, family in MODELS.items()]
    flags += ["--api-key", KEY, "--api-key", OTHER_KEY, "--max-steps", ENDLESS_STEPS]
    flags += [
        "--state-dir",
        state,
        "--max-frames",
        40,
        "--max-seconds",
        20,
        "--max-input-seconds",
        30,
    ]
    with serving(*flags, "--max-file-mb", 8, "--max-pixels", 512 * 512, key=KEY) as client:
        yield client
