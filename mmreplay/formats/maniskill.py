"""``maniskill``: an HDF5 file with a group ``traj_N`` for each episode, and a JSON file beside it."""

import json
import re
from pathlib import Path
from typing import Any

from mmreplay.formats.common import hdf5, values
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.source import ImportStream, Job, by_number

GROUP = re.compile(r"traj_([0-9]+)")
_STATES = "env_states"


def read(path: Path, job: Job) -> ImportStream:
    file = job.cleanup.enter_context(hdf5.open_file(path))
    names = sorted(filter(GROUP.fullmatch, file), key=by_number)
    job.leave_out(sorted(set(file) - set(names)), "not among the episodes")
    beside = path.with_suffix(".json")
    described = json.loads(beside.read_bytes()) if beside.is_file() else {}
    if not described:
        job.notes.append(f"There is no {beside.name} beside it, so the environment and the seeds are not known")
    listed = {f"traj_{episode['episode_id']}": episode for episode in described.pop("episodes", [])}

    def opener(name: str, _: object) -> dict[str, Column]:
        return hdf5.arrays(file[name])

    def labels(name: str) -> dict[str, Any]:
        known = {key: value for key, value in listed.get(name, {}).items() if key != "elapsed_steps"}
        return hdf5.attributes(file[name]) | known

    keys, places = opener(names[0], None).keys() if names else (), {}
    is_named = any(str(new).split("/")[0] == "obs" for new in job.rename.values())
    if not is_named and not any(key.split("/")[0] == "obs" for key in keys):
        places = {key: ("obs", *key.split("/")[1:]) for key in keys if key.split("/")[0] == _STATES}
        job.notes += [f"It was recorded without observations, so {_STATES} is obs"] if places else []
    meta, own = values.as_meta({**file.attrs, **described}, job), ("obs", "actions", "rewards")
    reader = Episodes(names, opener, job, None, "final obs", labels=labels, own=own, places=places, before=(_STATES,))
    return reader.source(meta)
