"""Which tasks a signature has, and which of them a model can really do."""

import numpy as np
from diffusers.pipelines.qwenimage.pipeline_output import QwenImagePipelineOutput
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput

from stages import Encoder
from stages.media.made import Made
from stages.media.rendering import OutputSpec, render_all
from stages.probe.interface import find_interface
from stages.probe.tasks import inputs_of, task_of, tasks_in
from tests.architectures import parts


def test_the_tasks_of_a_signature_are_the_sets_of_inputs_that_make_sense():
    tasks = [*tasks_in({"image", "last_image", "video", "mask"})]

    assert tasks[:2] == ["text", "image"] and len(tasks) == len(set(tasks)) == 9
    assert not {"last_image", "mask_video"} & set(tasks) and "video+mask_video" in tasks
    assert [task_of(inputs_of(task)) for task in tasks] == tasks


def test_an_input_that_the_pipeline_would_ignore_is_refused(checkpoint, monkeypatch):
    monkeypatch.setattr("stages.probe.interface._size_multiple", lambda *_: 32)

    interface, _ = find_interface(Encoder(checkpoint("wan_ti2v")).runner)

    assert "image" in interface.tasks
    assert "ignores last_image" in interface.why_not["image+last_image"]


def test_a_pipeline_that_would_leave_out_a_denoiser_is_not_derived(checkpoint):
    interface, _ = find_interface(Encoder(checkpoint("wan22")).runner)

    assert "leave out the model's transformer_2" in interface.why_not["video"]


def test_the_layers_of_one_sample_are_outputs_of_their_own_and_no_video():
    layers = np.stack([np.asarray(parts.picture(8, 8, seed)) / 255 for seed in range(3)])[None]

    pictures = Made.of(QwenImagePipelineOutput(images=layers))
    video = Made.of(WanPipelineOutput(frames=layers))

    assert (pictures.kind, video.kind) == ("image", "video")
    assert len({media.data for media in render_all(pictures, OutputSpec()).outputs}) == 3
