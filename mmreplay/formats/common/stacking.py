"""Recognising, from the first steps of a source, which observations are stacks of frames."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from mmreplay.formats.common import columns
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import OBS, Piece, twin
from mmreplay.store.advice import find_stacking
from mmreplay.values import trees

Stacks = dict[trees.Path, tuple[int, int]]  # the number of frames and their axis, by leaf
_VOTES = 32
_MOST_BYTES = 64 << 20
_MOST_PIECES = 256


def _vote(obs: np.ndarray, after: np.ndarray) -> tuple[int, int] | None:
    if obs.ndim == 2:  # a stack of vectors
        found = find_stacking(obs[None, ..., None], after[None, ..., None])
        return (found[0], 0) if found else None
    return find_stacking(obs[None], after[None])


def detect(pieces: Iterator[Piece]) -> tuple[Stacks, Iterator[Piece]]:
    """The stacks, and the same pieces again. Only steps that change the observation are evidence."""
    votes: dict[trees.Path, Counter[tuple[int, int] | None]] = {}
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += sum(value.nbytes for value in piece.values.values())
        for path, obs in piece.values.items():
            if path[0] == "obs" and obs.ndim > 2 and columns.is_numeric(obs):
                after = piece.values.get(twin(path))
                if after is None:
                    obs = np.concatenate([*(before.values[path][-piece.envs :] for before in held[-2:-1]), obs])
                    after = obs[piece.envs :]
                changed = np.flatnonzero(columns.differ(obs[: len(after)], after))[:_VOTES]
                votes.setdefault(path, Counter()).update(_vote(obs[row], after[row]) for row in changed)
        if size >= _MOST_BYTES or len(held) >= _MOST_PIECES or all(v.total() >= _VOTES for v in votes.values()):
            break
    winners = {path: count.most_common(1)[0][0] for path, count in votes.items() if count}
    again = (held.pop(0) for _ in range(len(held)))
    return {path: winner for path, winner in winners.items() if winner}, chain(again, pieces)


def recorded(record: Record, piece: Piece) -> Stacks:
    stacks = {tuple(entry["path"]): (entry["stack"], entry["axis"]) for entry in record.fields.values()}
    return {path: stack for path, stack in stacks.items() if path[0] == "obs" and stack[0] > 1 and path in piece.values}


def settings(stacks: Stacks) -> tuple[Any, Any]:
    """``frame_stack`` and ``stack_axis``."""
    if not stacks or OBS in stacks:
        return stacks.get(OBS, (1, 0))
    frames, axes = (trees.build((path[1:], stack[part]) for path, stack in stacks.items()) for part in (0, 1))
    return frames, axes
