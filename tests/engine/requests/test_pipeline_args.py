"""Free-form arguments cannot get round a limit, or name a file."""

import pytest

from engine import Config, JobError
from engine.requests.pipeline_args import check_arguments

CONFIG = Config(max_steps=50, max_pixels=1024**2, max_frames=81)


def check(name, value):
    check_arguments("pipeline_args", {name: value}, {name: (type(value),)}, "Pipeline", CONFIG)


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("max_area", 1024**2, 1024**2 + 1),
        ("resolution", 1024, 2048),
        ("target_size", [1024, 1024], [1024, 9000]),
        ("prior_num_inference_steps", 50, 51),
        ("video_length", 81, 82),
        ("num_frames_per_chunk", 9, 900),
        ("max_new_tokens", 256, 10**6),
        ("layers", 4, 1000),
        ("sigmas", [0.5] * 50, [0.5] * 51),
        ("timesteps", [999, 500], [10**9]),
        ("eta", 0.5, -1e30),
        ("options", {"steps": 3}, {"steps": 3000}),
        ("options", {"mode": "a"}, {"lora_path": "/etc/passwd"}),
    ],
)
def test_a_value_is_held_to_the_limit_that_its_name_suggests(name, allowed, refused):
    check(name, allowed)
    with pytest.raises(JobError) as error:
        check(name, refused)

    assert error.value.param == f"pipeline_args.{name}"


@pytest.mark.parametrize("name", ["video", "ref_audio", "pose_path", "output_dir", "output_type"])
def test_no_text_is_taken_for_a_file(name):
    with pytest.raises(JobError, match=name):
        check(name, "/etc/passwd")
