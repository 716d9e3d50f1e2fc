"""Outputs say that they are generated, and can be signed."""

import base64
import io
import json
import struct
import subprocess
import wave
from xml.etree import ElementTree

import av
import c2pa
import numpy as np
import pytest
from PIL import Image

from engine import Config, Engine, Output, StartError
from engine.job_service.signing import Signer
from stages.demo import CHECKPOINT
from stages.media.made import Made
from stages.media.provenance import SourceType
from stages.media.rendering import CONTENT_TYPES, OutputSpec, render_all
from tests.adapting import as_json, left_half, picture
from tests.serving import FUSED, serving

GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
REQUEST = {"prompt": "a red circle", "num_inference_steps": 2}
KEYS = {"ec": "ec -pkeyopt ec_paramgen_curve:P-256", "rsa": "rsa:2048", "ed25519": "ed25519"}


def certificate(folder, kind="ec"):
    """Gives a chain from an authority of the test's own, and its key."""

    def openssl(name, *more):
        line = f"req -x509 -newkey {KEYS[kind]} -nodes -days 2 -subj /O=Test/CN={name}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(
            ["openssl", *line.split(), *files, *more], cwd=folder, check=True, capture_output=True
        )

    openssl("authority", "-addext", "keyUsage=keyCertSign")
    uses = (
        "basicConstraints=CA:FALSE",
        "keyUsage=digitalSignature",
        "extendedKeyUsage=emailProtection",
    )
    issuer = ["-CA", "authority.pem", "-CAkey", "authority.key"]
    openssl("signer", *issuer, *(part for use in uses for part in ("-addext", use)))
    return {"c2pa_cert": folder / "signer.pem", "c2pa_key": folder / "signer.key"}


def verified(data, content_type, folder):
    anchors = {"trust": {"trust_anchors": (folder / "authority.pem").read_text()}}
    with (
        c2pa.Context.from_dict(anchors) as context,
        c2pa.Reader(content_type, io.BytesIO(data), context=context) as reader,
    ):
        return reader.get_validation_state(), json.dumps(reader.get_active_manifest())


def source_type_in(xmp):
    [description] = ElementTree.fromstring(xmp.strip()).iterfind(".//{*}Description")
    return description.get("{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType")


def parts_of(data, start, order):
    """Walk an MP4's boxes or a WAV's chunks, which must end where the file does."""
    while start < len(data):
        if order == ">":
            size, name = struct.unpack_from(">I4s", data, start)
        else:
            name, size = struct.unpack_from("<4sI", data, start)
            size += 8 + size % 2
        yield name, data[start + 8 : (start := start + size)]
    assert start == len(data)


def said_by(data, form):
    if form == "mp4":
        return source_type_in(dict(parts_of(data, 0, ">"))[b"uuid"][16:])
    if form == "wav":
        assert struct.unpack_from("<I", data, 4) == (len(data) - 8,)
        with wave.open(io.BytesIO(data)) as sound:
            assert sound.getnframes() == 8000
        return source_type_in(dict(parts_of(data, 12, "<"))[b"_PMX"])
    if form == "mp3":
        packet = data.partition(b"PRIV")[2].partition(b"XMP\0")[2]
        return source_type_in(b"".join(packet.partition(b'<?xpacket end="w"?>')[:2]))
    if form == "flac":
        with av.open(io.BytesIO(data)) as container:
            return container.metadata["DIGITALSOURCETYPE"]
    return source_type_in(Image.open(io.BytesIO(data)).info["xmp"])


@pytest.mark.parametrize("form", CONTENT_TYPES)
def test_every_format_is_marked_and_can_be_signed(form, tmp_path):
    noise = np.random.default_rng(0).random
    made = Made([noise((4, 16, 16, 3))], noise((1, 8000)) - 0.5)
    spec = OutputSpec(form, fps=4, sample_rate=8000, source_type=SourceType.GENERATED)
    [media] = render_all(made, spec).outputs
    output = Output(0, 16, 16, media.content_type, (), "", media.data)

    signed = Signer(Config(**certificate(tmp_path)), tmp_path).sign(
        output, "demo", SourceType.GENERATED
    )

    assert said_by(media.data, form) == said_by(signed.data, form) == GENERATED
    state, manifest = verified(signed.data, media.content_type, tmp_path)
    assert state == "Trusted" and GENERATED in manifest


def test_a_large_output_is_signed_from_file_to_file(tmp_path):
    sound = np.random.default_rng(0).random((2, 10**6)) - 0.5
    [media] = render_all(
        Made(sound=sound), OutputSpec("wav", sample_rate=8000, on_disk=True)
    ).outputs
    output = Output(0, 0, 0, media.content_type, (), "", spooled=media.file)

    signed = Signer(Config(**certificate(tmp_path)), tmp_path).sign(
        output, "m", SourceType.GENERATED
    )

    assert (
        not signed.data and verified(signed.spooled.read(), "audio/wav", tmp_path)[0] == "Trusted"
    )


@pytest.mark.parametrize("kind", ["rsa", "ed25519"])
def test_the_key_decides_the_algorithm_and_must_be_the_certificates(kind, tmp_path):
    files = certificate(tmp_path, kind)
    Signer(Config(**files), tmp_path)

    with pytest.raises(StartError, match="not that of the first certificate"):
        Engine(executor="local", **files | {"c2pa_key": tmp_path / "authority.key"}).__enter__()


def test_a_server_signs_what_it_serves_and_a_changed_file_is_invalid(tmp_path, door):
    flags = [f"--{name.replace('_', '-')}={file}" for name, file in certificate(tmp_path).items()]
    flags += ["--model", f"demo={CHECKPOINT}", "--model", f"bare={CHECKPOINT}"]
    masked = as_json({"image": picture(1, (64, 64)), "mask_image": left_half((64, 64))})

    with serving(*flags, *FUSED, *door, "--models", 'bare={"no_provenance": true}') as client:
        stored = client.get(client.ended(client.submit(**REQUEST))["outputs"][0]["url"]).content
        inpainted, bare = (
            base64.b64decode(client.generate(**REQUEST | more)["outputs"][0]["b64_json"])
            for more in (masked, {"model": "bare"})
        )

    state, manifest = verified(stored, "image/png", tmp_path)
    assert (state, said_by(stored, "png")) == ("Trusted", GENERATED) and "circle" not in manifest
    assert (
        verified(stored.replace(b"red circle", b"big circle"), "image/png", tmp_path)[0]
        == "Invalid"
    )
    assert said_by(inpainted, "png").endswith("/compositeWithTrainedAlgorithmicMedia")
    assert "compositeWithTrainedAlgorithmicMedia" in verified(inpainted, "image/png", tmp_path)[1]
    assert "xmp" not in Image.open(io.BytesIO(bare)).info
