"""The statistics that LeRobot normalises with, gathered a few rows at a time."""

import math
from typing import Any

import numpy as np

from mmreplay.reports.moments import Moments

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("min", "max", "mean", "std", *_QUANTILES)
_MOST_ELEMENTS = 1 << 10  # A wider array gets one figure for all its elements.
_PIXELS = 1 << 10  # of each image, evenly spaced


class Statistics:
    """Of one feature, for each episode and for all. Those of an image are by channel, from 0 to 1."""

    def __init__(self, shape: tuple[int, ...], is_image: bool, lengths: list[int]) -> None:
        elements, self._is_image, self._lengths = math.prod(shape), is_image, lengths
        self._shape = (3, 1, 1) if is_image else shape if 1 < elements <= _MOST_ELEMENTS else (1,)
        self._stride = max(1, elements // math.prod(self._shape) // _PIXELS) | 1
        self._each = len(range(0, elements // math.prod(self._shape), self._stride))
        self._all, self._episode = self._moments(lengths), self._moments(lengths[:1])
        self._figures, self._done = np.empty((len(lengths), len(_NAMES), math.prod(self._shape))), 0

    def _moments(self, lengths: list[int]) -> Moments:
        return Moments(sum(lengths) * self._each, math.prod(self._shape))

    def add(self, values: np.ndarray) -> None:
        """The next rows of the current episode. Images have their channels last."""
        width = math.prod(self._shape)
        rows = values.reshape(len(values), -1, width)[:, :: self._stride].reshape(-1, width)
        for moments in (self._all, self._episode):
            moments.add(rows.T / 255 if self._is_image else rows.T)

    def end_episode(self) -> None:
        self._figures[self._done] = self._episode.figures(list(_QUANTILES.values()))
        self._done += 1
        self._episode = self._moments(self._lengths[self._done : self._done + 1])

    def by_episode(self, part: slice) -> dict[str, np.ndarray]:
        figures = self._figures[part].reshape(-1, len(_NAMES), *self._shape).swapaxes(0, 1)
        return {**dict(zip(_NAMES, figures, strict=True)), "count": np.array(self._lengths[part])[:, None]}

    def overall(self) -> dict[str, Any]:
        figures = self._all.figures(list(_QUANTILES.values())).reshape(len(_NAMES), *self._shape).tolist()
        return {**dict(zip(_NAMES, figures, strict=True)), "count": [sum(self._lengths)]}
