"""``gif``: an episode, or the frames of one step's stack, as an animation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay import checks
from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, record
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import twin
from mmreplay.schema import Leaf

_STEP_MS, _STACK_MS = 60, 400
_GRAYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()
_SMALLEST_SIDE, _MOST_CHANNELS = 4, 16


def _frames(leaf: Leaf, value: np.ndarray) -> np.ndarray | None:
    """One value as pictures, oldest first: (n, height, width) or (n, height, width, 3). None if it is not any."""
    frames = np.stack(np.split(value, leaf.stack, leaf.axis)) if leaf.stack > 1 else value[None]
    frames = frames.reshape(len(frames), *(size for size in frames.shape[1:] if size != 1))
    if frames.ndim == 5 and len(frames) == 1:
        frames = frames[0]
    if frames.ndim == 4:
        if frames.shape[1] < frames.shape[3]:
            frames = np.moveaxis(frames, 1, 3)
        count, height, width, channels = frames.shape
        if not 0 < channels <= _MOST_CHANNELS:
            return None
        each = 1 if channels % 3 else 3
        frames = np.moveaxis(frames.reshape(count, height, width, channels // each, each), 3, 1)
        frames = frames.reshape(count * channels // each, height, width, *([3] if each == 3 else []))
    elif frames.ndim != 3:
        return None
    return frames if min(frames.shape[1:3]) >= _SMALLEST_SIDE and leaf.dtype.kind not in "cO" else None


def _choose(selection: Selection) -> Leaf:
    images = [leaf for leaf in selection.leaves.values() if _frames(leaf, np.zeros(leaf.shape, leaf.dtype)) is not None]
    if not images:
        shapes = ", ".join(f"{leaf.label} {leaf.shape}" for leaf in list(selection.leaves.values())[:8])
        raise ArgumentError(f"a GIF needs images, and none of these is one: {shapes}")
    if others := [leaf.label for leaf in images[1:] if leaf.path != twin(images[0].path)]:
        selection.notes.append(f"Shows {images[0].label}. Choose another with --fields: {', '.join(others[:8])}")
    return images[0]


def _pictures(selection: Selection, leaf: Leaf) -> Iterator[np.ndarray]:
    column, single = selection.column(leaf.path), len(selection.ids) == 1
    if not single and leaf.path[0] == "obs" and twin(leaf.path) in selection.leaves:
        column = columns.joined(
            [(column, 0, len(selection.ids)), (selection.column(twin(leaf.path), selection.ids[-1:]), 0, 1)]
        )
    low, high = 0.0, 255.0
    if leaf.dtype != np.uint8:
        finite = (values[np.isfinite(values)] for _, values in columns.pieces(column))
        bounds = np.array([(values.min(initial=0), values.max(initial=0)) for values in finite], float)
        low, high = bounds.min(), bounds.max()
        selection.notes.append(f"Values from {low:g} to {high:g} are scaled to run from black to white")
    for _, values in columns.pieces(column):
        for value in values:
            frames = _frames(leaf, value)
            assert frames is not None
            for frame in frames if single else frames[-1:]:
                yield np.nan_to_num((frame.astype(float) - low) * (255 / (high - low or 1))).clip(0, 255).round()


def record_of(path: Path) -> record.Record | None:
    with checks.require("PIL.Image", "images").open(path, formats=["GIF"]) as image:
        return record.parse(image.info.get("comment"))


def write(path: Path, selection: Selection) -> None:
    pillow, plugin = checks.require("PIL.Image", "images"), checks.require("PIL.GifImagePlugin", "images")
    leaf = _choose(selection)
    if len(selection.episodes) > 1:
        raise ArgumentError(
            f"a GIF shows one episode or one step, and {len(selection.episodes):,} episodes are chosen. "
            "Choose one, as in --episodes -1, or a step with --steps ID"
        )
    selection.expect([leaf])
    duration = _STACK_MS if len(selection.ids) == 1 else _STEP_MS
    # Frame by frame: Pillow's own save keeps every frame in memory, and drops those that repeat.
    with path.open("xb") as file:
        for number, picture in enumerate(_pictures(selection, leaf)):
            image = pillow.fromarray(picture.astype(np.uint8))
            if picture.ndim == 3:
                image = image.quantize()
            else:
                image.putpalette(_GRAYS)
            if not number:
                info = {"loop": 0, "comment": record.Record().text()}
                file.writelines(plugin.getheader(image.copy(), info=info)[0])
            file.writelines(plugin.getdata(image, duration=duration, include_color_table=True))
        file.write(b";")
