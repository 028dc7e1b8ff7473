"""Statistics of each of some elements, gathered a few values at a time. Those that are not finite are left out."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

_SAMPLE_NUMBERS = 1 << 21  # Quantiles are of evenly spaced values, if there are more numbers than this,
_LEAST_SAMPLE = 64  # but of at least this many for each element.


class Moments:
    def __init__(self, expected: int, elements: int, *, sampled: bool = True) -> None:
        """``expected`` is about how many values each element will get. Quantiles need them ``sampled``."""
        self._sampled = sampled
        self._stride = max(1, min(math.ceil(expected * elements / _SAMPLE_NUMBERS), expected // _LEAST_SAMPLE)) | 1
        self._seen, self._sample = 0, [np.empty((elements, 0))]
        self._count, self._mean, self._squares = np.zeros((3, elements))
        self._low, self._high = np.full((2, elements), np.nan)

    def add(self, values: np.ndarray) -> None:
        """``values`` is shaped (elements, n)."""
        values = np.ascontiguousarray(values, np.float64)
        count = (finite := np.isfinite(values)).sum(axis=1)
        whole = count.sum() == values.size
        values = values if whole else np.where(finite, values, np.nan)
        if self._sampled:
            self._sample.append(values[:, -self._seen % self._stride :: self._stride].copy())
        self._seen, total = self._seen + values.shape[1], np.sum if whole else np.nansum
        with np.errstate(all="ignore"):
            mean = total(values, axis=1) / np.maximum(count, 1)
            self._count += count
            shift, share = mean - self._mean, count / np.maximum(self._count, 1)
            self._squares += total((values - mean[:, None]) ** 2, axis=1) + count * shift**2 * (1 - share)
            self._mean += shift * share
        self._low = np.fmin(self._low, np.fmin.reduce(values, axis=1))
        self._high = np.fmax(self._high, np.fmax.reduce(values, axis=1))

    @property
    def nonfinite(self) -> int:
        return int(self._seen * len(self._count) - self._count.sum())

    def sample(self) -> np.ndarray:
        return np.concatenate(self._sample, axis=1)

    def figures(self, quantiles: Sequence[float]) -> np.ndarray:
        """A row each for min, max, mean and std, and then for the quantiles. NaN where an element had no value."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # for an element with no finite value
            sample, mean = self.sample(), np.where(self._count > 0, self._mean, np.nan)
            sample = sample if sample.size else np.full((len(mean), 1), np.nan)
            found = (np.nanquantile if self.nonfinite else np.quantile)(sample, quantiles, axis=1) if quantiles else ()
            return np.stack([self._low, self._high, mean, np.sqrt(self._squares / self._count), *found])


class Histogram:
    """The same for uint8: exact, and many times faster."""

    nonfinite = 0

    def __init__(self, elements: int) -> None:
        self._counts = np.zeros((elements, 256), np.int64)

    def add(self, values: np.ndarray) -> None:
        for counts, row in zip(self._counts, np.ascontiguousarray(values), strict=True):
            even = len(row) - len(row) % 2  # Counting two bytes at a time halves the work.
            pairs = np.bincount(row[:even].view(np.uint16), minlength=1 << 16).reshape(256, 256)
            counts += pairs.sum(axis=0) + pairs.sum(axis=1) + np.bincount(row[even:], minlength=256)

    def figures(self, quantiles: Sequence[float]) -> np.ndarray:
        levels, rows = np.arange(256), []
        for counts in self._counts:
            if not (total := counts.sum()):
                return np.full((4 + len(quantiles), len(self._counts)), np.nan)
            places = np.array([0, 1, *quantiles]) * (total - 1)
            below, above = (counts.cumsum().searchsorted(at(places), side="right") for at in (np.floor, np.ceil))
            low, high, *found = below + (above - below) * (places % 1)
            mean = counts @ levels / total
            rows.append([low, high, mean, math.sqrt(counts @ (levels - mean) ** 2 / total), *found])
        return np.array(rows).T
