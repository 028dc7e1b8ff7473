"""Warnings about steps that are stored exactly, but suggest a mistake. Each is given once."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

import numpy as np

from mmreplay.errors import MMReplayWarning
from mmreplay.kernel.interface import ALARM, RESETS, UNSHIFTED

if TYPE_CHECKING:
    from mmreplay.store.store import Store

_EVIDENCE = 16  # steps
_ADVICE = {
    "resets": "{count} times, obs differed from its environment's last next_obs with no terminated or truncated in "
    "between, so a new episode began. Pass the flags, env= or first=",
    "unshifted": "the observations are not stacks that shift by one frame, so each is stored whole. Nothing is lost, "
    "but check frame_stack and stack_axis",
    "unstacked": "{label} looks like a stack of {k} frames, so each frame is stored {k} times. Create the store with "
    "frame_stack={k}, stack_axis={axis}",
}


def find_stacking(obs: np.ndarray, next_obs: np.ndarray) -> tuple[int, int] | None:
    """(frame_stack, stack_axis) if each of the images in ``next_obs`` is that in ``obs``, shifted by a frame."""
    if obs.ndim < 4 or obs.tobytes() == next_obs.tobytes():
        return None
    for axis in (0, -1):
        before, after = (np.moveaxis(array, 1 if axis == 0 else -1, 0) for array in (obs, next_obs))
        for channels in range(1, min(len(before) // 2, 4) + 1):
            shifts = len(before) % channels == 0 and len(before) <= 16 * channels
            if shifts and before[channels:].tobytes() == after[:-channels].tobytes():
                return len(before) // channels, axis
    return None


class Adviser:
    def __init__(self, opened_at: int) -> None:
        self._opened_at = opened_at
        self._pending = {"resets", "unshifted", *([] if opened_at else ["unstacked"])}

    def mute(self, *topics: str) -> None:
        """For a caller who knows what it is doing: "resets", "unshifted" or "unstacked"."""
        self._pending -= set(topics)

    def _warn(self, topic: str, **facts: object) -> None:
        self._pending.discard(topic)
        frame, level = sys._getframe(), 1
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("mmreplay."):
            frame, level = frame.f_back, level + 1
        warnings.warn(_ADVICE[topic].format(**facts), MMReplayWarning, stacklevel=level)

    def review(self, store: Store, envs: int) -> None:
        """Call it with no lock held: a warning runs the caller's code."""
        counters, added = store.contents.steps.counters, store.contents.steps.stop - self._opened_at
        counters[ALARM] = 0
        if "resets" in self._pending and counters[RESETS] >= _EVIDENCE + envs:
            self._warn("resets", count=counters[RESETS])
        if "unshifted" in self._pending and counters[UNSHIFTED] >= max(_EVIDENCE + envs, added / 2):
            self._warn("unshifted")
        if "unstacked" in self._pending and added >= _EVIDENCE:
            self._pending.discard("unstacked")
            self._look_for_stacks(store)

    def _look_for_stacks(self, store: Store) -> None:
        contents, steps = store.contents, store.contents.steps
        assert contents.schema is not None
        for leaf in contents.schema.under("next_obs"):
            if leaf.kind == "frames" and leaf.stack == 1 and len(leaf.shape) >= 3 and 0 < leaf.nbytes <= 1 << 20:
                with store.lock:
                    if store.closed:
                        return
                    ids = np.arange(max(steps.start, steps.stop - 4), steps.stop)
                    decode = contents.plan_read((contents.schema.by_path[("obs", *leaf.path[1:])], leaf), ids)
                if found := find_stacking(*decode()):
                    self._warn("unstacked", label=leaf.label, k=found[0], axis=found[1])
