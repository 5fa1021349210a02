"""The files that `detect` draws: writing one, and telling one from a user's image."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import IO, TYPE_CHECKING

from onnxrep.extras import needs_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MARK = ".boxes"
_JPEG_HEADER = 158  # bytes, up to the end of the quantization tables, which precede the image's size
# Plain 8-bit colour, the fastest compression, and after the header only a colour profile or a transparent colour.
_PNG_HEADER = re.compile(rb"\x89PNG.{8}IHDR.{8}\x08\x02.{11}(?:(?:iCCP|tRNS).*?)?IDAT\x78\x01", re.DOTALL)
_OPENCV_CHUNK = b"\x00\x00\x20\x00IDAT"  # it compresses alike, but in chunks of 8 KB


def save_drawing(image: Image, stream: IO[bytes], suffix: str) -> None:
    image.save(stream, "JPEG" if suffix == ".jpg" else "PNG", quality=92, compress_level=1)


def is_drawing(path: Path) -> bool:
    """By its name and the settings it was encoded with, which every release has used, and which an editor changes."""
    if not path.name.endswith((f"{MARK}.png", f"{MARK}.jpg")) or not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(1 << 20)
    if path.suffix == ".png":
        header = _PNG_HEADER.match(start)
        return header is not None and _OPENCV_CHUNK not in header[0]
    with needs_extra("eval"):
        from PIL import Image

    save_drawing(Image.new("RGB", (1, 1)), model := io.BytesIO(), ".jpg")
    ours, comment = model.getvalue()[:_JPEG_HEADER], 0
    if start[20:22] == b"\xff\xfe":  # the photograph's own, which is carried over
        comment = 2 + int.from_bytes(start[22:24], "big")
    return (start[:20] + start[20 + comment :]).startswith(ours)
