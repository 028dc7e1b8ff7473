"""``mp4``: an episode as a video, with its cameras side by side."""

import os
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from mmreplay.formats.common import animation, record, video
from mmreplay.formats.common.selection import Selection
from mmreplay.reports import images
from mmreplay.values import checks

_LEAST_HEIGHT, _MOST_WIDTH = 256, 8192
_FPS, _STACK_FPS = 30.0, 2.5


def record_of(path: Path) -> record.Record | None:
    with checks.require("av", "video").open(os.fspath(path), format="mp4") as file:
        return record.parse(file.metadata.get("comment"))


def _sizes(pictures: tuple[np.ndarray, ...]) -> list[tuple[int, int]]:
    """One height for all, and even sides. Small pictures grow by a whole factor, which keeps their pixels sharp."""
    tallest, ratios = max(len(picture) for picture in pictures), [p.shape[1] / len(p) for p in pictures]
    height = min(tallest * -(-_LEAST_HEIGHT // tallest), _MOST_WIDTH / sum(ratios), _MOST_WIDTH)
    return [(2 * max(1, round(height / 2)), 2 * max(1, round(height * ratio / 2))) for ratio in ratios]


def _resized(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    frame = video.library().VideoFrame.from_ndarray(
        np.ascontiguousarray(picture), "rgb24" if picture.ndim == 3 else "gray"
    )
    method = "POINT" if height >= 2 * len(picture) else "BILINEAR"
    return frame.reformat(width, height, "rgb24", interpolation=method).to_ndarray()


def _fps(selection: Selection) -> float:
    stored = selection.record.meta.get("fps")
    known = selection.fps or (stored if type(stored) in (int, float) and 0.01 <= stored <= 1000 else None)  # type: ignore[operator]
    if known is None and len(selection.ids) > 1:
        selection.notes.append(f"Plays at {_FPS:g} steps a second. To change that, pass --fps")
    return selection.fps or (_STACK_FPS if len(selection.ids) == 1 else known or _FPS)


def write(path: Path, selection: Selection) -> None:
    checks.require("av", "video")
    animation.check(selection, leaves := images.cameras(list(selection.leaves.values())), "a video")
    selection.expect(leaves)
    if len(leaves) > 1:
        selection.notes.append(f"From left to right: {', '.join(leaf.label for leaf in leaves)}")
    moments = zip_longest(*(animation.pictures(selection, leaf) for leaf in leaves))
    sizes = _sizes(shown := next(moments))
    shape = sizes[0][0], sum(width for _, width in sizes)
    with video.Writer(path, shape, _fps(selection), video.FOR_WATCHING, record.Record().text()) as writer:
        for moment in chain([shown], moments):
            shown = tuple(old if new is None else new for old, new in zip(shown, moment, strict=True))
            writer.write(
                np.hstack([_resized(picture, *size) for picture, size in zip(shown, sizes, strict=True)])[None]
            )
