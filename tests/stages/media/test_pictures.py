import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps

from stages.media.made import Made
from stages.media.rendering import OutputSpec, render, sampled
from stages.media.uploads import Upload
from tests.pictures import distance, photo, played, region, saved, with_hole

GREY = photo().convert("L")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MORE_FRAMES = {"save_all": True, "append_images": [ImageOps.mirror(photo())]}


def opened(data, is_mask=False):
    upload = Upload.read(data, is_mask)
    image = upload.open()
    assert (image.mode, image.size) == ("L" if is_mask else "RGB", (upload.width, upload.height))
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "tolerance"),
    [
        (photo(), "PNG", {}, 0),
        (photo(), "BMP", {}, 0),
        (photo(), "TIFF", {"compression": "tiff_lzw"}, 0),
        (photo(), "WEBP", {"lossless": True}, 0),
        (photo(), "PNG", {"icc_profile": SRGB}, 0),
        (photo(), "PNG", {"icc_profile": b"damaged"}, 0),
        (photo(), "PNG", MORE_FRAMES, 0),
        (photo(), "WEBP", {"lossless": True, **MORE_FRAMES}, 0),
        (photo().convert("RGBA"), "PNG", {}, 0),
        (photo(), "JPEG", {"progressive": True}, 3),
        (photo(), "JPEG", {"exif": b"Exif\0\0II*\0\xff\xff"}, 3),
        (photo(), "MPO", MORE_FRAMES, 3),
        (photo(), "HEIF", {"quality": 90}, 3),
        (photo(), "AVIF", {"quality": 90}, 3),
        (photo().convert("CMYK"), "JPEG", {}, 3),
        (photo().quantize(), "PNG", {}, 3),
        (photo(), "GIF", MORE_FRAMES, 3),
    ],
)
def test_a_picture_is_the_same_however_it_was_saved(image, format, options, tolerance):
    assert distance(opened(saved(image, format, **options)), photo()) <= tolerance


@pytest.mark.parametrize(
    ("image", "format"),
    [
        (GREY, "PNG"),
        (GREY.convert("LA"), "PNG"),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 257), "PNG"),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 257), "TIFF"),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"),
    ],
)
def test_greys_of_any_depth_keep_their_levels(image, format):
    assert distance(opened(saved(image, format)), GREY.convert("RGB")) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    [
        (2, Image.Transpose.FLIP_LEFT_RIGHT),
        (3, Image.Transpose.ROTATE_180),
        (6, Image.Transpose.ROTATE_90),
        (8, Image.Transpose.ROTATE_270),
    ],
)
def test_a_phones_picture_comes_out_upright_and_stays_so(format, orientation, as_stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation

    image = opened(saved(photo().transpose(as_stored), format, exif=exif.tobytes(), quality=90))

    assert distance(image, photo()) < 3
    assert distance(ImageOps.exif_transpose(image), photo()) < 3


def test_a_colour_profile_is_applied():
    # sRGB with its red and blue primaries exchanged, by exchanging the names in its tag table.
    [tags] = struct.unpack_from(">I", SRGB, 128)
    end = 132 + 12 * tags
    table = SRGB[:end].replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")

    image = opened(saved(photo(), icc_profile=table + SRGB[end:]))

    assert distance(image, np.asarray(photo())[..., ::-1]) < 1


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_transparent_parts_are_white_whatever_lies_under_them(format):
    expected = Image.composite(Image.new("RGB", (48, 32), "white"), photo(), region())
    assert distance(opened(saved(with_hole(photo(), region()), format)), expected) < 4


SOFT = region().filter(ImageFilter.GaussianBlur(3))


@pytest.mark.parametrize(
    ("mask", "options", "meant"),
    [
        (region(), {}, region()),
        (region().convert("1"), {}, region()),
        (region().convert("RGB"), {}, region()),
        (region().convert("RGBA"), {}, region()),
        (region().convert("P"), {}, region()),
        (with_hole(photo(), region()), {}, region()),
        (with_hole(Image.new("L", (48, 32), "white"), region()).convert("LA"), {}, region()),
        (ImageOps.invert(region()).convert("P"), {"transparency": 0}, region()),
        (SOFT, {}, SOFT),
        (with_hole(photo(), SOFT), {}, SOFT),
    ],
)
def test_every_kind_of_mask_gives_the_intended_region(mask, options, meant):
    assert distance(opened(saved(mask, **options), is_mask=True), meant) == 0


def clip(frames=9, width=112, height=80):
    """Each frame is brighter than the one before."""
    still = np.asarray(photo(width, height)) / 255
    return np.stack([still * (0.5 + index / 20) for index in range(frames)])


@pytest.mark.parametrize(
    ("width", "height", "frames", "pixel_format"),
    [(100, 76, 8, "yuv420p"), (100, 75, 8, "yuv444p"), (2, 2, 1, "yuv420p"), (1, 1, 2, "yuv444p")],
)
def test_a_video_has_exactly_the_size_and_frames_asked_for(width, height, frames, pixel_format):
    output_spec = OutputSpec("mp4", width, height, frames, fps=24)

    video = render(clip(), output_spec)

    shown, kind = played(video.data)
    top, left = (80 - height) // 2, (112 - width) // 2
    assert distance(shown, clip()[:frames, top : top + height, left : left + width] * 255) < 2.5
    assert kind == ("h264", pixel_format, 24)
    assert (video.content_type, video.width, video.height) == ("video/mp4", width, height)
    assert video.data.index(b"moov") < video.data.index(b"mdat")
    assert bool(output_spec.warnings) == (pixel_format != "yuv420p")


@pytest.mark.parametrize("made", [(192, 128), (24, 16)])
def test_a_picture_of_a_size_that_the_pipeline_chose_is_scaled_whole_with_a_warning(made):
    array, output_spec = np.asarray(photo(*made)) / 255, OutputSpec("png", 48, planned=(48, 32))

    assert distance(opened(render(array, output_spec).data), photo(48, 32)) < 2
    assert next(output_spec.warnings_about(Made([array]))).startswith(
        f"size: the pipeline chose {made[0]}x"
    )
    assert not [*output_spec.warnings_about(Made([np.asarray(photo(48, 32))]))]


def test_a_video_as_an_image_is_its_middle_frame():
    assert distance(opened(render(clip(), OutputSpec("png")).data), clip()[4] * 255) < 0.5


def test_a_result_with_alpha_can_be_a_jpeg():
    picture = render(np.asarray(photo().convert("RGBA")) / 255, OutputSpec("jpeg"))

    assert picture.data.startswith(b"\xff\xd8")
    assert distance(opened(picture.data), photo()) < 3


def test_a_model_that_takes_transparency_gets_the_file_as_it_is():
    cut = with_hole(photo(), GREY)

    assert np.array_equal(Upload.read(saved(cut, "PNG")).open(with_alpha=True), cut)


def test_a_transparent_output_is_on_white_as_a_jpeg_and_is_moderated_both_ways():
    array, spec = np.zeros((16, 16, 4), np.float32), OutputSpec("jpeg")

    assert np.asarray(opened(render(array, spec).data)).min() == 255
    assert "transparency" in "".join(spec.warnings_about(Made([array])))
    assert [np.asarray(image).mean() for image in sampled(array, spec)] == [255, 0]
