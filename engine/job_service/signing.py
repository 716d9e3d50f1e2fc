"""Signing outputs with C2PA manifests. It is done here, so that the key never goes to a worker."""

import io
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image

from engine.config import Config
from engine.errors import StartError
from engine.jobs import Output
from stages.errors import one_line
from stages.media.files import LocalFile, opened
from stages.media.provenance import SourceType


class Signer:
    """Holds the certificate and its key. `sign` blocks, and any thread may call it."""

    def __init__(self, config: Config, spool: Path) -> None:
        """Sign a small picture, so that a mistake is a `StartError` and fails no job."""
        assert config.c2pa_cert and config.c2pa_key
        try:
            import c2pa
        except ImportError:
            raise StartError("--c2pa-cert needs `pip install 'triptych-serve[c2pa]'`") from None
        self._c2pa, self._spool, self._release = c2pa, spool, version("triptych-serve")
        try:
            chain, key = (p.expanduser().read_bytes() for p in (config.c2pa_cert, config.c2pa_key))
            clock = config.c2pa_timestamp_url and config.c2pa_timestamp_url.encode()
            self._credentials = _algorithm_of(chain, key), chain, key, clock
            Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "png")
            trial = Output(0, 8, 8, "image/png", (), "", picture.getvalue())
            self.sign(trial, "", SourceType.GENERATED)
        except Exception as error:
            raise StartError(
                f"cannot sign with --c2pa-cert and --c2pa-key: {one_line(error)}"
            ) from None

    def sign(self, output: Output, model: str, source_type: SourceType) -> Output:
        """The manifest names the model, and neither the prompt nor the tenant."""
        made = {"digitalSourceType": str(source_type), "softwareAgent": {"name": model}}
        manifest = {
            "claim_generator_info": [{"name": "Triptych", "version": self._release}],
            "assertions": [
                {"label": "c2pa.actions", "data": {"actions": [{"action": "c2pa.created", **made}]}}
            ],
        }
        c2pa, file = self._c2pa, output.spooled and LocalFile.temporary(self._spool)
        with (
            c2pa.Context.from_dict({"builder": {"thumbnail": {"enabled": False}}}) as context,
            c2pa.Signer.from_info(c2pa.C2paSignerInfo(*self._credentials)) as signer,
            c2pa.Builder(manifest, context) as builder,
            opened(output.spooled or output.data) as source,
            open(file, "r+b") if file else io.BytesIO() as signed,
        ):
            builder.sign(signer, output.content_type, source, signed)
            data = signed.getvalue() if isinstance(signed, io.BytesIO) else b""
        return replace(output, data=data, spooled=file)


def _algorithm_of(chain: bytes, key: bytes) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    public: Any = load_pem_private_key(key, None).public_key()
    if x509.load_pem_x509_certificates(chain)[0].public_key() != public:
        raise ValueError("the key is not that of the first certificate")
    if isinstance(public, ec.EllipticCurvePublicKey):
        return b"es%d" % min(public.curve.key_size, 512)
    return b"ps256" if isinstance(public, rsa.RSAPublicKey) else b"ed25519"
