"""What LeRobot calls each of a store's fields, and how ``meta/info.json`` describes it."""

from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import video
from mmreplay.formats.common.selection import safe
from mmreplay.formats.lerobot.reader import PLACES
from mmreplay.values.schema import Leaf

_KEYS = {name: key for key, name in PLACES.items()}
_SMALLEST_SIDE = 8
_MOST_AXES = 5


def image_sides(leaf: Leaf) -> tuple[int, ...] | None:
    """The height and width, if the leaf is a colour image."""
    if leaf.path[0] != "obs" or leaf.dtype != np.uint8 or len(leaf.shape) != 3 or leaf.stack > 1:
        return None
    if leaf.shape[2] == 3:
        sides = leaf.shape[:2]
    elif leaf.shape[0] == 3:
        sides = leaf.shape[1:]
    else:
        return None
    return sides if min(sides) >= _SMALLEST_SIDE else None


def key_of(leaf: Leaf) -> str:
    """obs/top is ``observation.images.top`` if it is an image, and a plain obs is ``observation.state``."""
    head, *rest = map(safe, leaf.path)
    if head != "obs":
        return ".".join([_KEYS.get(head, head), *rest])
    if image_sides(leaf) is None:
        return "observation." + (".".join(rest) or "state")
    if rest[:1] == ["images"]:
        rest = rest[1:]
    return "observation.images." + (".".join(rest) or "image")


def describe(leaf: Leaf, names: Any) -> dict[str, Any]:
    """``names`` are those of its elements, if the store's meta has any."""
    sides = image_sides(leaf)
    if sides is not None:
        kind = "video" if video.can_encode(*sides) else "image"
        return {"dtype": kind, "shape": [*sides, 3], "names": ["height", "width", "channels"]}
    is_text = leaf.dtype.hasobject
    most_axes = 0 if is_text else _MOST_AXES
    if leaf.dtype.kind == "c" or 0 in leaf.shape or len(leaf.shape) > most_axes:
        raise ArgumentError(
            f"LeRobot has no feature for {leaf.label}, of {leaf.dtype} {leaf.shape}. Leave it out of --fields"
        )
    return {"dtype": "string" if is_text else leaf.dtype.name, "shape": leaf.shape or (1,), "names": names}


def video_info(feature: dict[str, Any], fps: float) -> dict[str, Any]:
    """What LeRobot would find by probing a camera's files."""
    height, width, channels = feature["shape"]
    return {
        "video.height": height,
        "video.width": width,
        "video.codec": video.CODEC,
        "video.pix_fmt": video.PIXELS,
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": channels,
        "has_audio": False,
    }
