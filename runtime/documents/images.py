"""Image files as people have them, turned into upright RGB pixels."""

import io

from pi_heif import register_heif_opener
from PIL import Image, ImageOps

from fireside.runtime.core.errors import InvalidRequest

# Above any phone's ordinary photo, and 200 MB once decoded.
MAX_PIXELS = 64_000_000
# Projectors shrink anything larger, and far more slowly.
MAX_SIDE = 4096
# Some of Pillow's other formats are decoded by outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "HEIF")

# Our own limit is checked below, with a better message.
Image.MAX_IMAGE_PIXELS = None
register_heif_opener()


def pixels(data: bytes) -> Image.Image:
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise InvalidRequest(
                f"an image has {picture.width:,} × {picture.height:,} pixels, "
                f"and the limit is {MAX_PIXELS // 10**6} million",
                "scale it down",
            )
        picture = ImageOps.exif_transpose(picture)
        if picture.mode == "I;16":
            # Conversion would clip such values, not scale them.
            picture = picture.point(lambda value: value / 256)
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    except InvalidRequest:
        raise
    # Pillow's decoders raise all kinds of errors at a damaged file.
    except Exception:
        raise InvalidRequest(
            "an image is damaged, or in a format that cannot be read",
            "send a whole JPEG, PNG, WebP, GIF, BMP, AVIF or HEIC file",
        ) from None
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    if picture.mode == "RGBA":
        # What is transparent is seen on white, as on a page.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture.convert("RGB")
