"""Which of a file's arrays is which field. A key is an array's name, with slashes between the groups above it."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import ACTION, EPISODES, LEFT_OUT, REWARD, TERMINATED, TRUNCATED, Job
from mmreplay.values import trees
from mmreplay.values.schema import STANDARD
from mmreplay.values.wording import listed

HINTS = ("done", "not_done", "first")  # These say where episodes end, and are not stored as they are.
_OBS = ["obs", "ob", "o", "observation", "observations"]
_STATE = ["s", "state", "states"]
_ALIASES = {
    "obs": _OBS + _STATE,
    "next_obs": [
        form.format(name) for name in _OBS + _STATE for form in ("next{}", "{}next", "new{}", "{}2", "{}prime", "{}tp1")
    ]
    + ["ns", "sp"],
    "action": ["a", "ac", "acs", "act", "acts", "action", "actions"],
    "reward": ["r", "rew", "rews", "reward", "rewards"],
    "terminated": ["terminated", "terminateds", "terminal", "terminals", "termination", "terminations", "isterminal",
                   "dead", "dw", "donewin"],
    "truncated": ["truncated", "truncateds", "truncation", "truncations", "timeout", "timeouts"],
    "done": ["d", "done", "dones", "islast", "episodeend", "episodeterminal", "episodeterminals"],
    "not_done": ["notdone", "notdones"],
    "first": ["first", "isfirst", "episodestart", "episodestarts"],
}  # fmt: skip
_ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in aliases}


def plain(name: str) -> str:
    name = re.sub(r"(?<=[a-z])['_]$", "next", name.strip().lower())  # s' and state_
    return re.sub(r"[\W_]+", "", re.sub(r"_(buf|buffer|memory)$", "", name))


def role_of(key: str) -> str | None:
    return _ROLES.get(plain(key.split("/")[0]))


@dataclass
class Names:
    fields: dict[trees.Path, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)

    def put(self, path: trees.Path, key: str) -> None:
        for other, holder in self.fields.items():
            if other[: len(path)] == path[: len(other)]:
                raise ArgumentError(
                    f"{holder!r} and {key!r} would both be stored as {trees.label(min(path, other))}. "
                    f"Rename one, as in --map {key}=other_name, or leave it out with --map {key}="
                )
        self.fields[path] = key

    def assign(self, path: trees.Path, key: str) -> None:
        if len(path) == 1 and path[0] in HINTS:
            if (other := self.hints.setdefault(path[0], key)) != key:
                raise ArgumentError(f"{other!r} and {key!r} would both be {path[0]}. Leave one out with --map {key}=")
        else:
            self.put(path, key)

    def has(self, role: str) -> bool:
        return role in self.hints or any(path[0] == role for path in self.fields)

    def extras(self) -> dict[trees.Path, str]:
        return {path: key for path, key in self.fields.items() if path[0] not in STANDARD}

    def remove(self, keys: Collection[str]) -> None:
        self.fields = {path: key for path, key in self.fields.items() if key not in keys}
        self.hints = {hint: key for hint, key in self.hints.items() if key not in keys}

    def is_needed(self, key: str) -> bool:
        return key in self.hints.values() or any(key == k and path[0] in STANDARD for path, k in self.fields.items())


def _renamed(keys: Collection[str], rename: Mapping[str, str | None]) -> dict[str, trees.Path | None]:
    found: dict[str, trees.Path | None] = {}
    for old in sorted(rename, key=len):  # The most specific name comes last, and wins.
        new, matches = rename[old], [key for key in keys if key == old or key.startswith(f"{old}/")]
        if not matches:
            advice = f"Did you mean --map {new}={old}?" if new in keys else f"It has {listed(keys, 24)}"
            raise ArgumentError(f"--map: the source has no array {old!r}. {advice}")
        for key in matches:
            found[key] = (*new.split("/"), *key[len(old) :].split("/")[1:]) if new else None
    return found


def _guess(names: Names, free: list[str], own: Collection[str], rest_is_obs: bool) -> list[str]:
    """Give keys their roles by their usual names. Returns those that have none."""
    candidates: dict[str, list[str]] = {}
    for head in dict.fromkeys(key.split("/")[0] for key in free):
        role = role_of(head)
        if role and not names.has(role) and not (rest_is_obs and plain(head) in _STATE):
            candidates.setdefault(role, []).append(head)
    roles = {}
    for role, heads in candidates.items():
        if len(heads := [head for head in heads if head in own] or heads) > 1:
            raise ArgumentError(f"{listed(heads)} could each be {role}. Choose one, as in --map {heads[0]}={role}")
        roles[heads[0]] = role
    rest = []
    for key in free:
        head, *below = key.split("/")
        if head in roles:
            names.assign((roles[head], *below), key)
        else:
            rest.append(key)
    return rest


def resolve(
    keys: Collection[str],
    job: Job,
    record: Record | None,
    *,
    own: Collection[str] = (),
    places: Mapping[str, trees.Path] | None = None,
    is_observed: Callable[[str], bool] | None = None,
) -> Names:
    """By the caller's word, an export's record, the format's ``places``, and the usual names, where its ``own`` win.

    Other keys become extra fields. If there is no observation then, those that pass ``is_observed`` make one up.
    """
    names, renamed, free = Names(), _renamed(keys, job.rename), []
    job.settled |= renamed.keys()
    for key in keys:
        if key in renamed:
            if (path := renamed[key]) is not None:
                names.assign(path, key)
        elif record is not None and key in record.fields:
            names.put(tuple(record.fields[key]["path"]), key)
        elif record is not None and key == record.first:
            names.hints["first"] = key
        elif record is None and places is not None and key in places:
            names.assign(places[key], key)
        elif record is None or key not in record.fillers:
            free.append(key)
    if record is None:
        free = _guess(names, free, own, is_observed is not None)
    observed = list(filter(is_observed, free)) if is_observed and not names.has("obs") else []
    for key in free:
        path = tuple(key.split("/"))
        names.put(path if key not in observed else ("obs", *path) if len(observed) > 1 else ("obs",), key)
    job.route(keys, LEFT_OUT)
    job.route(names.hints.values(), EPISODES)
    job.routes |= {key: "/".join(path) for path, key in names.fields.items()}
    if not names.has("obs"):
        raise ArgumentError(
            f"none of the arrays ({listed(keys, 24) or 'there are none'}) is named like an observation. "
            "Say which it is with --map NAME=obs"
        )
    return names


def is_not_logged(key: str) -> bool:
    """For Dreamer's files, where every array is observed unless its name says that the run kept it for itself."""
    return not re.fullmatch(r"log[_/].*|logprob|discount|reset|id|stepid|consec|(enc|dyn|dec)/.*|deter|stoch", key)


def tidy(path: trees.Path, key: str, column: Column, record: Record | None, *, actions: bool = True) -> Column:
    """A column with the shape that its field should have: rewards and discrete actions often come as (N, 1)."""
    if record is not None and key in record.fields:
        return columns.recast(column, record.fields[key]["shape"])
    scalar = path == REWARD or (actions and path == ACTION and column.dtype.kind in "iu")
    return columns.recast(column, ()) if scalar and math.prod(column.shape[1:]) == 1 else column


def endings(names: Names, arrays: Mapping[str, Column]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The terminated and truncated flags, each None if the arrays do not tell. ``done`` means either."""
    keys = [names.fields.get(TERMINATED), names.fields.get(TRUNCATED), *map(names.hints.get, HINTS[:2])]
    terminated, truncated, done, not_done = (None if key is None else columns.flags(arrays[key], key) for key in keys)
    if done is None and not_done is not None:
        done = ~not_done
    if done is not None and terminated is None:
        terminated = done if truncated is None else done & ~truncated
    elif done is not None and terminated is not None:
        truncated = done & ~terminated if truncated is None else truncated | (done & ~terminated)
    return terminated, truncated
