"""Which fields are images, and their values as pictures."""

import base64
import io
import math

import numpy as np

from mmreplay.values import bfloat16, checks
from mmreplay.values.schema import Leaf

_SMALLEST_SIDE, _MOST_CHANNELS = 4, 16
_MOST_PLANES = 64
_MOST_PNG_PIXELS = 128 * 128  # A larger picture, or one in colour, is much smaller as JPEG.

Levels = tuple[float, float]  # the values that are shown as black and as white


def sides_at(leaf: Leaf) -> int | None:
    """The axis of an image's height, which that of its width follows. None for a field that is not an image.

    Only observations are taken for images in any dtype but uint8, as latents and chunks of actions are grids too.
    """
    shape, is_observed = leaf.shape, leaf.path[0] in ("obs", "next_obs")
    if len(shape) < 2 or leaf.dtype.kind in "cO" or not (is_observed or leaf.dtype == np.uint8):
        return None
    axis = max(range(len(shape) - 1), key=lambda at: (min(shape[at : at + 2]), at))
    planes = math.prod(shape[:axis] + shape[axis + 2 :])
    is_large = min(shape[axis : axis + 2]) >= (8 if leaf.dtype == np.uint8 else 16)
    return axis if is_large and 0 < planes <= _MOST_PLANES else None


def is_image(leaf: Leaf) -> bool:
    return sides_at(leaf) is not None


def frames(leaf: Leaf, value: np.ndarray) -> np.ndarray | None:
    """One value as pictures, oldest first: (n, height, width) or (n, height, width, 3). None if it is not any."""
    found = np.stack(np.split(value, leaf.stack, leaf.axis)) if leaf.stack > 1 else value[None]
    found = found.reshape(len(found), *(size for size in found.shape[1:] if size != 1))
    if found.ndim == 5 and len(found) == 1:
        found = found[0]
    if found.ndim == 4:
        if found.shape[1] < found.shape[3]:
            found = np.moveaxis(found, 1, 3)
        count, height, width, channels = found.shape
        if not 0 < channels <= _MOST_CHANNELS:
            return None
        each = 1 if channels % 3 else 3
        found = np.moveaxis(found.reshape(count, height, width, channels // each, each), 3, 1)
        found = found.reshape(count * channels // each, height, width, *([3] if each == 3 else []))
    elif found.ndim != 3:
        return None
    return found if min(found.shape[1:3]) >= _SMALLEST_SIDE and leaf.dtype.kind not in "cO" else None


def can_show(leaf: Leaf) -> bool:
    return frames(leaf, np.zeros(leaf.shape, leaf.dtype)) is not None


def cameras(leaves: list[Leaf]) -> list[Leaf]:
    """The images to show of a step. Those of next_obs are the following step's, unless there are no others."""
    found = [leaf for leaf in leaves if is_image(leaf) and can_show(leaf)]
    return [leaf for leaf in found if leaf.path[0] != "next_obs"] or found


def levels(values: np.ndarray, earlier: Levels = (0, 0)) -> Levels:
    """Those that cover these values too."""
    if values.dtype == np.uint8:
        return 0, 255
    finite = (values := bfloat16.widened(values))[np.isfinite(values)]
    return min(earlier[0], float(finite.min(initial=0))), max(earlier[1], float(finite.max(initial=0)))


def as_bytes(picture: np.ndarray, scale: Levels) -> np.ndarray:
    if picture.dtype == np.uint8:
        return picture
    low, high = scale
    return (
        np.nan_to_num((picture.astype(float) - low) * (255 / (high - low or 1))).clip(0, 255).round().astype(np.uint8)
    )


def newest(leaf: Leaf, value: np.ndarray, scale: Levels) -> np.ndarray:
    found = frames(leaf, value)
    assert found is not None
    return as_bytes(found[-1], scale)


def data_url(picture: np.ndarray, most_side: int) -> str:
    image = checks.require("PIL.Image", "images").fromarray(np.ascontiguousarray(picture))
    image.thumbnail((most_side, most_side))
    kind = "png" if picture.ndim == 2 and picture.size <= _MOST_PNG_PIXELS else "jpeg"
    image.save(file := io.BytesIO(), kind, **({"quality": 80} if kind == "jpeg" else {}))
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
