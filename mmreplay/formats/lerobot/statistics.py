"""The statistics that LeRobot normalises with, gathered a few rows at a time."""

import math
from typing import Any

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("min", "max", "mean", "std", *_QUANTILES)
_SAMPLE_NUMBERS = 1 << 20  # Quantiles are of evenly spaced rows, if there are more numbers than this.
_MOST_ELEMENTS = 1 << 10  # A wider array gets one figure for all its elements.
_PIXELS = 1 << 10  # of each image, evenly spaced


class _Moments:
    def __init__(self, expected: int) -> None:
        self._expected, self._count, self._sample = expected, 0, list[np.ndarray]()
        self._low, self._high, self._mean, self._squares = (np.array(v) for v in (np.inf, -np.inf, 0.0, 0.0))

    def add(self, rows: np.ndarray) -> None:
        stride = math.ceil(self._expected * rows.shape[1] / _SAMPLE_NUMBERS) | 1
        self._sample.append(rows[-self._count % stride :: stride].copy())
        self._count += len(rows)
        shift, share = rows.mean(axis=0) - self._mean, len(rows) / self._count
        self._squares = self._squares + len(rows) * (rows.var(axis=0) + shift**2 * (1 - share))
        self._mean = self._mean + shift * share
        self._low, self._high = np.minimum(self._low, rows.min(axis=0)), np.maximum(self._high, rows.max(axis=0))

    def figures(self) -> np.ndarray:
        quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        return np.stack([self._low, self._high, self._mean, np.sqrt(self._squares / self._count), *quantiles])


class Statistics:
    """Of one feature, for each episode and for all. Those of an image are by channel, from 0 to 1."""

    def __init__(self, shape: tuple[int, ...], is_image: bool, lengths: list[int]) -> None:
        elements, self._is_image, self._lengths = math.prod(shape), is_image, lengths
        self._shape = (3, 1, 1) if is_image else shape if 1 < elements <= _MOST_ELEMENTS else (1,)
        self._stride = max(1, elements // math.prod(self._shape) // _PIXELS) | 1
        self._each = len(range(0, elements // math.prod(self._shape), self._stride))
        self._all, self._episode = _Moments(sum(lengths) * self._each), _Moments(lengths[0] * self._each)
        self._figures, self._done = np.empty((len(lengths), len(_NAMES), math.prod(self._shape))), 0

    def add(self, values: np.ndarray) -> None:
        """The next rows of the current episode. Images have their channels last."""
        width = math.prod(self._shape)
        rows = values.reshape(len(values), -1, width)[:, :: self._stride].reshape(-1, width)
        rows = rows / 255 if self._is_image else rows.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            self._all.add(rows)
            self._episode.add(rows)

    def end_episode(self) -> None:
        with np.errstate(invalid="ignore"):
            self._figures[self._done] = self._episode.figures()
        self._done += 1
        self._episode = _Moments(sum(self._lengths[self._done : self._done + 1]) * self._each)

    def by_episode(self, part: slice) -> dict[str, np.ndarray]:
        figures = self._figures[part].reshape(-1, len(_NAMES), *self._shape).swapaxes(0, 1)
        return {**dict(zip(_NAMES, figures, strict=True)), "count": np.array(self._lengths[part])[:, None]}

    def overall(self) -> dict[str, Any]:
        with np.errstate(invalid="ignore"):
            figures = self._all.figures().reshape(len(_NAMES), *self._shape).tolist()
        return {**dict(zip(_NAMES, figures, strict=True)), "count": [sum(self._lengths)]}
