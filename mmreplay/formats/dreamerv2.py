"""``dreamerv2``: episode files as DreamerV2 and dreamerv3-torch load them. Importing reads them as ``episode-npz``."""

from pathlib import Path

import numpy as np

from mmreplay.formats import episode_npz
from mmreplay.formats.common import npy
from mmreplay.formats.common.selection import Selection

record_of = episode_npz.record_of
_MARKS = ("is_first", "is_last")


def write(path: Path, selection: Selection) -> None:
    about, top = selection.record, dict[str, str]()
    for number, arrays in enumerate(episode_npz.episodes_of(path, selection, reserved=_MARKS)):
        t = np.arange(len(selection.episodes[number]) + 1)
        if "is_terminal" not in arrays:
            arrays["is_terminal"] = np.zeros(len(t), bool)
        arrays |= {"is_first": t == 0, "is_last": t == t[-1]}
        # Its observation is a dict, whose keys stand beside the other arrays.
        top = {key: name for key in arrays if (name := key.removeprefix("observation/")) not in arrays}
        npy.write_npz(path / f"episode{number:06d}-{t[-1]}.npz", {top.get(key, key): arrays[key] for key in arrays})
    about.fields = {top.get(key, key): entry for key, entry in about.fields.items()}
    about.fillers += [key for key in (*_MARKS, "is_terminal") if key not in about.fields]
    about.write_sidecar(path)
