"""Reading image and mask files the way that a viewer shows them, and writing masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from lrsearch.core.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm"),
)
MAX_PIXELS = 175_000_000
COLOURS = 2**16
"""A mask's colour is stored as COLOURS + 0xRRGGBB, above every grey level and palette index."""

# Pillow reads more formats, but opens some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path}: has more than {MAX_PIXELS:,} pixels, which is the limit")
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: is not an image, or is damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {reason}") from None


def size_of(path: Path) -> tuple[int, int]:
    """Height and width after EXIF rotation."""
    with _opened(path) as image:
        turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
        return image.size if turned else (image.height, image.width)


def read_image(path: Path, grey: bool = False, at_least: int | None = None) -> Tensor:
    """The image as a uint8 tensor of shape (1, channels, height, width).

    With `at_least`, a JPEG is decoded at the smallest scale whose sides are that long, which
    is several times faster.
    """
    with _opened(path) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # Pillow would clip these at 255
            values = np.asarray(image, dtype=np.float32)
            full = 1 if image.mode == "F" and values.max() <= 1 else 65535
            image = Image.fromarray((values * (255 / full)).round().clip(0, 255).astype(np.uint8))
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        mode = "L" if grey else "RGB"
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    return torch.from_numpy(np.atleast_3d(pixels))[None].permute(0, 3, 1, 2)


def read_mask(path: Path) -> Tensor:
    """(1, 1, height, width) values: palette indices, grey levels or colours."""
    with _opened(path) as image:
        if image.format == "JPEG":
            raise InputError(f"{path}: JPEG blurs a mask's values; save masks as PNG")
        ImageOps.exif_transpose(image, in_place=True)
        if len(image.getbands()) == 1:
            values = np.asarray(image.convert("L") if image.mode == "1" else image).astype(np.int32)
        else:
            red, green, blue = np.asarray(image.convert("RGB")).astype(np.int32).transpose(2, 0, 1)
            colour = COLOURS + (red << 16 | green << 8 | blue)
            values = np.where((red == green) & (green == blue), red, colour)
    return torch.from_numpy(values)[None, None]


def write_mask(indices: Tensor, values: Sequence[int], path: Path) -> None:
    """Save class indices as a PNG that holds the values, or colours, of the training masks."""
    if max(values) >= COLOURS:
        codes = [each - COLOURS if each >= COLOURS else each * 0x010101 for each in values]
        table = np.array([list(code.to_bytes(3)) for code in codes], dtype=np.uint8)
    else:
        table = np.array(values, dtype=np.uint8 if max(values) < 256 else np.uint16)
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(table[indices.numpy()]).save(path)
