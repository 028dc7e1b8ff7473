"""Warnings about steps that are stored exactly, but suggest a mistake. Each is given once."""

import sys
import warnings

import numpy as np

from mmreplay.errors import MMReplayWarning
from mmreplay.kernel.interface import ALARM, RESETS, UNSHIFTED
from mmreplay.store.core import StoreCore

_EVIDENCE = 16  # steps
_STEPS_TO_COMPARE = 4
_MOST_COMPARED_BYTES = 1 << 20  # of one observation
_MOST_CHANNELS = 4
_MOST_FRAMES = 16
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
        batch_axis = 1 if axis == 0 else -1
        before, after = np.moveaxis(obs, batch_axis, 0), np.moveaxis(next_obs, batch_axis, 0)
        for channels in range(1, min(len(before) // 2, _MOST_CHANNELS) + 1):
            could_be_stack = len(before) % channels == 0 and len(before) <= _MOST_FRAMES * channels
            if could_be_stack and before[channels:].tobytes() == after[:-channels].tobytes():
                return len(before) // channels, axis
    return None


class Adviser:
    def __init__(self, core: StoreCore) -> None:
        self._core = core
        self._opened_at = core.contents.steps.stop
        self._pending = {"resets", "unshifted"}
        if not self._opened_at:
            self._pending.add("unstacked")

    def mute(self, *topics: str) -> None:
        """For a caller who knows what it is doing: "resets", "unshifted" or "unstacked"."""
        self._pending -= set(topics)

    def _warn(self, topic: str, **facts: object) -> None:
        self._pending.discard(topic)
        frame, level = sys._getframe(), 1  # noqa: SLF001
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("mmreplay."):
            frame, level = frame.f_back, level + 1
        warnings.warn(_ADVICE[topic].format(**facts), MMReplayWarning, stacklevel=level)

    def review(self, envs: int) -> None:
        """Call it with no lock held: a warning runs the caller's code."""
        steps = self._core.contents.steps
        counters = steps.counters
        counters[ALARM] = 0
        added = steps.stop - self._opened_at
        if "resets" in self._pending and counters[RESETS] >= _EVIDENCE + envs:
            self._warn("resets", count=counters[RESETS])
        if "unshifted" in self._pending and counters[UNSHIFTED] >= max(_EVIDENCE + envs, added / 2):
            self._warn("unshifted")
        if "unstacked" in self._pending and added >= _EVIDENCE:
            self._pending.discard("unstacked")
            self._look_for_stacks()

    def _look_for_stacks(self) -> None:
        core = self._core
        contents, steps = core.contents, core.contents.steps
        assert contents.schema is not None
        for twin in contents.schema.under("next_obs"):
            field = contents.fields[twin.name]
            if not field.has_frames or twin.stack > 1 or len(twin.shape) < 3 or twin.nbytes > _MOST_COMPARED_BYTES:
                continue
            with core.lock:
                if core.closed:
                    return
                ids = np.arange(max(steps.start, steps.stop - _STEPS_TO_COMPARE), steps.stop)
                decode = contents.plan_scan((field.leaf, twin), ids)
            stacking = find_stacking(*decode())
            if stacking is not None:
                frames, axis = stacking
                self._warn("unstacked", label=twin.label, k=frames, axis=axis)
