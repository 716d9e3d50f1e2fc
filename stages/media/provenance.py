"""Saying within a file that it was generated, as IPTC's digital source type in XMP."""

import struct
import uuid
from enum import StrEnum

from stages.media.files import LocalFile

_XMP_BOX = uuid.UUID("be7acfcb-97a9-42e8-9c71-999491e3afac").bytes


class SourceType(StrEnum):
    GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
    INPAINTED = (
        "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
    )

    @property
    def xmp(self) -> bytes:
        return (
            '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
            '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
            '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
            '<rdf:Description rdf:about=""'
            ' xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"'
            f' Iptc4xmpExt:DigitalSourceType="{self}"/>'
            '</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
        ).encode()

    def tags(self, format: str) -> dict[str, str]:
        """Give FFmpeg's metadata for a sound. XMP has no place in FLAC, which gets a comment."""
        return {
            "mp3": {"id3v2_priv.XMP": self.xmp.decode()},
            "flac": {"DIGITALSOURCETYPE": str(self)},
        }.get(format, {})

    def append_to(self, file: LocalFile, format: str) -> None:
        """Add the XMP to an MP4 or a WAV, into which FFmpeg cannot write it."""
        xmp = self.xmp + b" " * (len(self.xmp) % 2)
        if format == "mp4":
            file.write(file.size, struct.pack(">I4s16s", 24 + len(xmp), b"uuid", _XMP_BOX) + xmp)
        elif format == "wav":
            file.write(file.size, struct.pack("<4sI", b"_PMX", len(xmp)) + xmp)
            file.write(4, struct.pack("<I", min(file.size - 8, 2**32 - 1)))
