"""``gif``: an episode, or the frames of one step's stack, as an animation."""

from pathlib import Path

import numpy as np

from mmreplay.formats.common import animation, record
from mmreplay.formats.common.candidates import File
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import twin
from mmreplay.reports import images
from mmreplay.values import checks

SUFFIXES = (".gif",)
_STEP_MS = 60  # how long each step of an episode is shown
_STACK_MS = 400  # and each frame of a single step's stack
_GRAYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()  # as a palette


def recognises_file(file: File) -> bool:
    return file.head.startswith(b"GIF8")


def record_of(path: Path) -> record.Record | None:
    with checks.require("PIL.Image", "images").open(path, formats=["GIF"]) as image:
        return record.parse(image.info.get("comment"))


def write(path: Path, selection: Selection) -> None:
    pillow = checks.require("PIL.Image", "images")
    plugin = checks.require("PIL.GifImagePlugin", "images")
    found = [leaf for leaf in selection.leaves.values() if images.can_show(leaf)]
    animation.check(selection, found, "a GIF")
    leaf = found[0]
    others = [other.label for other in found[1:] if other.path != twin(leaf.path)]
    if others:
        selection.notes.append(f"Shows {leaf.label}. Choose another with --fields: {', '.join(others[:8])}")
    selection.expect([leaf])
    duration = _STACK_MS if len(selection.ids) == 1 else _STEP_MS
    # Frame by frame: Pillow's own save keeps every frame in memory, and drops those that repeat.
    with path.open("xb") as file:
        for number, picture in enumerate(animation.pictures(selection, leaf)):
            image = pillow.fromarray(picture.copy())
            if picture.ndim == 3:
                image = image.quantize()
            else:
                image.putpalette(_GRAYS)
            if not number:
                info = {"loop": 0, "comment": record.Record().text()}
                header, _ = plugin.getheader(image.copy(), info=info)
                file.writelines(header)
            file.writelines(plugin.getdata(image, duration=duration, include_color_table=True))
        file.write(b";")  # the GIF's trailer
