"""``aloha``: a folder with an ``episode_N.hdf5`` for each demonstration, as ALOHA and ACT record them."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmreplay.formats.common import hdf5
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.pictures import Pictures
from mmreplay.formats.common.source import ImportStream, Job, by_number, other_files
from mmreplay.values.wording import listed

_FILE = re.compile(r"episode_?[0-9]+\.(hdf5|h5)", re.IGNORECASE)
_SIZES = "compress_len"


def files_of(folder: Path) -> list[Path]:
    return sorted((file for file in folder.iterdir() if _FILE.fullmatch(file.name)), key=lambda f: by_number(f.name))


def is_episode(file: Any) -> bool:
    return "action" in file and "observations/qpos" in file and not {"terminals", "timeouts", "rewards"} & set(file)


def read(path: Path, job: Job) -> ImportStream:
    folder, files = (path, files_of(path)) if path.is_dir() else (path.parent, [path])
    job.leave_out(other_files(folder, files) if path.is_dir() else [], "not episodes")
    attributes, compressed = dict[str, dict[str, Any]](), dict[str, None]()

    def opener(name: str, cleanup: ExitStack) -> dict[str, Column]:
        try:
            file = cleanup.enter_context(hdf5.open_file(folder / name))
        except OSError as error:
            raise ValueError(f"{name}: {error}") from error
        arrays, attributes[name] = hdf5.arrays(file, jpeg=True), hdf5.attributes(file)
        attributes[name].pop("compress", None)
        compressed.update(dict.fromkeys(key for key, column in arrays.items() if isinstance(column, Pictures)))
        if arrays.pop(_SIZES, None) is not None:
            job.route([_SIZES], "(sizes of the JPEG files)")
        return arrays

    names = [file.name for file in files]
    episodes = Episodes(
        names, opener, job, None, "steps", labels=attributes.__getitem__, own=("observations", "action")
    )
    if compressed:
        job.notes.append(
            f"The JPEG files of {listed(compressed)} are decoded as RGB. ALOHA's own loader uses OpenCV, which gives "
            "the channels in the opposite order, and its recorder relies on that. To match it, use images[..., ::-1]"
        )
    return episodes.source({})
