"""Videos and sounds as people have them, and the files that are made of a model's."""

import io
import socket
from fractions import Fraction

import av
import numpy as np
import pytest

from stages.errors import BadRequest
from stages.media.clips import Clip, Limits, Recording, Unusable, begins_as_a_video
from stages.media.files import LocalFile
from stages.media.inputs import VideoInput, open_all
from stages.media.made import Made
from stages.media.rendering import OutputSpec, render_all
from tests.clips import filmed, heard, recorded, scene, seen, tone
from tests.pictures import distance, photo, saved

LIMITS = Limits(seconds=60, pixels=10**6)
H264 = {"format": "mp4", "codec": "libx264", "pixels": "yuv420p"}
HEVC = {"format": "mov", "codec": "libx265", "options": {"x265-params": "log-level=0:pools=none"}}
"""x265 corrupts its own memory if a frame is smaller than 64 by 64."""
VP9 = {"format": "webm", "codec": "libvpx-vp9", "pixels": "yuv420p"}


def every_frame(data):
    clip = Clip.read(data, LIMITS)
    return clip, np.stack([*clip.frames(clip.times, (clip.width, clip.height), LIMITS.pixels)])


@pytest.mark.parametrize(
    ("size", "how"),
    [
        ((48, 32), H264),
        ((48, 32), H264 | {"movflags": "frag_keyframe+empty_moov"}),
        ((96, 64), HEVC | {"pixels": "yuv420p"}),
        ((96, 64), HEVC | {"pixels": "yuv420p10le"}),
        ((48, 32), {"codec": "prores_ks", "pixels": "yuv422p10le"}),
        ((47, 33), VP9),
        ((48, 32), VP9 | {"live": "1"}),
        ((47, 33), H264 | {"pixels": "yuv444p", "format": "matroska"}),
        ((48, 32), H264 | {"sound": tone(1, 8000)}),
    ],
)
def test_a_video_gives_every_frame_in_order_at_its_own_rate(size, how):
    frames = scene(12, *size)

    clip, read = every_frame(filmed(frames, fps=Fraction(30000, 1001), **how))

    assert (clip.width, clip.height) == size and clip.fps == pytest.approx(29.97, abs=0.002)
    assert distance(read, frames) < 4
    assert (np.diff(read.mean((1, 2, 3))) > 3).all()


def test_a_gif_gives_its_frames_for_as_long_as_it_shows_them():
    first, *others = (photo().point(lambda v, n=n: v - 12 * n) for n in range(3))
    data = saved(first, "GIF", save_all=True, append_images=others, duration=[100, 300, 100])

    clip, read = every_frame(data)

    assert (clip.duration, clip.fps) == (0.5, 6) and distance(read, [first, *others]) < 4
    assert clip.times_at([0, 0.1, 0.2, 0.3, 0.4]) == [0, 0.1, 0.1, 0.1, 0.4]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_video_is_upright(degrees, mirrored):
    frames = scene(2)
    upright = [np.rot90(frame, degrees // 90)[:, :: -1 if mirrored else 1] for frame in frames]

    clip, read = every_frame(filmed(frames, turn=(degrees, mirrored)))

    assert (clip.height, clip.width) == upright[0].shape[:2] and distance(read, upright) == 0


def test_pixels_that_are_not_square_are_stretched():
    clip = Clip.read(filmed(scene(2), aspect=Fraction(4, 3), **H264), LIMITS)

    assert (clip.width, clip.height) == (64, 32)


def test_a_variable_rate_is_averaged_and_each_moment_has_the_frame_on_display():
    times = [0, 30, 60, 200, 230, 400]

    clip, read = every_frame(filmed(scene(6), times=times, fps=30, **H264))

    assert len(read) == 6 and 13 < clip.fps <= 15
    assert clip.times_at([0, 0.1, 0.2, 0.3, 0.4]) == pytest.approx([0, 0.06, 0.2, 0.23, 0.4])


def test_the_colours_of_hd_and_of_hdr_are_those_that_a_player_shows():
    def colour(luma, blue, red, **tags):
        planes = np.concatenate(
            [np.full((32, 32), luma), np.repeat([[blue], [red]], 256, 1).reshape(16, 32)]
        )
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("libx264", 8, options={"qp": "0", **tags})
            stream.width = stream.height = 32
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.astype("u1"), "yuv420p")))
            container.mux(stream.encode())
        return every_frame(file.getvalue())[1][0, 16, 16].astype(int)

    assert colour(63, 102, 240, colorspace="bt709") == pytest.approx([255, 0, 0], abs=3)
    # BT.2408 has white at 58% of PQ and at 75% of HLG, and a grey card of 18% at 38% of either.
    for transfer, white in (("smpte2084", 0.58), ("arib-std-b67", 0.75)):
        hdr = {"colorspace": "bt2020nc", "color_primaries": "bt2020", "color_trc": transfer}
        assert colour(round(16 + 219 * white), 128, 128, **hdr) == pytest.approx([247] * 3, abs=4)
        assert 90 < colour(round(16 + 219 * 0.38), 128, 128, **hdr)[1] < 120


@pytest.mark.parametrize(
    ("rate", "format", "codec"),
    [
        (8000, "wav", "pcm_s16le"),
        (96000, "wav", "pcm_s24le"),
        (11025, "wav", "pcm_u8"),
        (44100, "flac", "flac"),
        (44100, "mp3", "libmp3lame"),
        (48000, "ipod", "aac"),
        (48000, "ogg", "libopus"),
        (48000, "webm", "libopus"),
    ],
)
def test_a_sound_is_the_same_in_any_format_and_at_any_rate(rate, format, codec):
    recording = Recording.read(recorded(tone(1, rate), rate, format, codec), LIMITS)

    samples = recording.samples(16000, 2)

    assert recording.duration == pytest.approx(1, abs=0.03)
    assert distance(samples[:, :15000], tone(1, 16000)[:, :15000]) < 0.02


def test_channels_are_mixed_without_a_change_of_loudness():
    mono, stereo, six = (recorded(tone(1, 8000, count), 8000) for count in (1, 2, 6))

    assert (Recording.read(mono, LIMITS).samples(8000, 2) == tone(1, 8000, 1)).all()
    assert (Recording.read(stereo, LIMITS).samples(8000, 1) == tone(1, 8000).mean(0)).all()
    assert Recording.read(six, LIMITS).samples(8000, 2).std(1).min() > 0.1


def test_limits_are_checked_from_the_header(monkeypatch):
    monkeypatch.setattr("stages.media.clips._decoded", None)

    with pytest.raises(Unusable, match="48x32 is over 1000 pixels"):
        Clip.read(filmed(scene(2), **H264), Limits(60, 1000))
    for how in (H264, VP9 | {"live": "1"}):
        with pytest.raises(Unusable, match="at most 1 s"):
            Clip.read(filmed(scene(16), **how), Limits(1, 10**6))
    with pytest.raises(Unusable, match="at most 1 s"):
        Recording.read(recorded(tone(2, 8000), 8000, "mp3", "libmp3lame"), Limits(1, 0))


@pytest.mark.parametrize("how", [H264, VP9, {}, H264 | {"movflags": "frag_keyframe+empty_moov"}])
def test_half_of_a_video_is_refused(how):
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, 48, 3), np.uint8)
    data = filmed(noise, **how)

    with pytest.raises((ValueError, av.FFmpegError)):
        Clip.read(data[: len(data) // 2], LIMITS)


def test_damage_in_the_middle_is_found_while_decoding_and_names_the_field():
    data = filmed(scene(12))
    middle = data.index(b"IHDR", len(data) // 2)
    clip = Clip.read(data[:middle] + bytes(40) + data[middle + 40 :], LIMITS)

    with pytest.raises(BadRequest, match="mask_video: the file is damaged"):
        open_all({"mask": VideoInput(clip, (48, 32), clip.times, LIMITS.pixels)})


def test_a_file_cannot_name_another_file_or_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(filmed(scene(8), **H264 | {"format": "mpegts"}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        lists = {"a.m3u8": playlist.format(address), "b.m3u8": playlist.format("other.ts")}
        lists["c.ffconcat"] = "ffconcat version 1.0\nfile other.ts\n"
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            for kind in (Clip, Recording):
                with pytest.raises(av.FFmpegError):
                    kind.read(LocalFile(name), LIMITS)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

    # Left to itself, FFmpeg follows them.
    for name in ("b.m3u8", "c.ffconcat"):
        with av.open(name) as container:
            assert container.streams.video


def test_a_video_is_told_from_a_picture_by_its_first_bytes():
    assert all(begins_as_a_video(filmed(scene(1), **how)) for how in (H264, VP9, {}))
    assert not any(begins_as_a_video(saved(photo(), f)) for f in ("HEIF", "AVIF", "GIF", "PNG"))


def test_a_videos_sound_is_in_step_with_its_frames_at_a_fractional_rate():
    frames, sound = np.zeros((50, 16, 16, 3), np.float32), np.zeros((2, 60_000), np.float32)
    frames[36], start = 1, round(36 * 1001 / 24000 * 24_000)
    sound[:, start : start + 1000] = tone(1, 24_000)[:, :1000]
    spec = OutputSpec("mp4", frames=48, fps=24000 / 1001, sample_rate=24_000)

    [media] = render_all(Made([frames], sound), spec).outputs

    (shown, fps), (samples, rate) = seen(media.data), heard(media.data)
    assert (len(shown), fps, media.duration) == (48, Fraction(24000, 1001), 2.002)
    beep = np.argmax(np.abs(samples[0]) > 0.1) / rate
    assert beep == pytest.approx(shown.mean((1, 2, 3)).argmax() / fps, abs=0.002)
    assert samples.shape[1] / rate == pytest.approx(2.002, abs=0.05)


@pytest.mark.parametrize(("format", "error"), [("wav", 1e-4), ("flac", 1e-4), ("mp3", 0.03)])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_sound_is_written_whole(format, error, channels):
    sound = tone(1.5, 44_100, channels)

    [media] = render_all(Made(sound=sound), OutputSpec(format, sample_rate=44_100)).outputs

    samples, rate = heard(media.data)
    assert (rate, media.duration) == (44_100, 1.5) and distance(samples, sound) < error


def test_a_sound_that_is_too_loud_is_clipped_with_a_warning():
    made, spec = Made(sound=tone(1, 8000) * 5), OutputSpec("wav", sample_rate=8000)

    samples, _ = heard(render_all(made, spec).outputs[0].data)

    assert distance(samples, made.sound.clip(-1, 1)) < 1e-4
    assert "clipped, as it reaches 2 times" in next(spec.warnings_about(made))
    assert not [*spec.warnings_about(Made(sound=tone(1, 8000)))]
