"""Decode an image file into upright RGB pixels, as a viewer would show it."""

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


def decode_image(data: bytes) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InvalidRequest(
                f"an image has {image.width:,} × {image.height:,} pixels, "
                f"and the limit is {MAX_PIXELS // 10**6} million",
                "scale it down",
            )
        image = ImageOps.exif_transpose(image)
        if image.mode == "I;16":
            # Conversion would clip such values, not scale them.
            image = image.point(lambda value: value / 256)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except InvalidRequest:
        raise
    # Pillow's decoders raise all kinds of errors at a damaged file.
    except Exception:
        raise InvalidRequest(
            "an image is damaged, or in a format that cannot be read",
            "send a whole JPEG, PNG, WebP, GIF, BMP, AVIF or HEIC file",
        ) from None
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    if image.mode == "RGBA":
        # What is transparent is seen on white, as on a page.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
