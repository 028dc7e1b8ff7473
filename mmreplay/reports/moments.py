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
        stride = min(math.ceil(expected * elements / _SAMPLE_NUMBERS), expected // _LEAST_SAMPLE)
        self._stride = max(1, stride) | 1  # An odd one falls in step with fewer periods.
        self._sample = [np.empty((elements, 0))]
        self._seen = 0  # values of each element
        # Of each element's finite values:
        self._count = np.zeros(elements)
        self._mean = np.zeros(elements)
        self._squares = np.zeros(elements)  # the sum of their squared distances from the mean
        self._low = np.full(elements, np.nan)
        self._high = np.full(elements, np.nan)

    def add(self, values: np.ndarray) -> None:
        """``values`` is shaped (elements, n)."""
        values = np.ascontiguousarray(values, np.float64)
        finite = np.isfinite(values)
        count = finite.sum(axis=1)
        all_finite = count.sum() == values.size
        if not all_finite:
            values = np.where(finite, values, np.nan)
        if self._sampled:
            first = -self._seen % self._stride
            self._sample.append(values[:, first :: self._stride].copy())
        self._seen += values.shape[1]
        total = np.sum if all_finite else np.nansum  # The first is quicker.
        with np.errstate(all="ignore"):
            # The new values' own mean and squares are merged with those so far, which loses no precision.
            mean = total(values, axis=1) / np.maximum(count, 1)
            squares = total((values - mean[:, None]) ** 2, axis=1)
            self._count += count
            shift = mean - self._mean
            share = count / np.maximum(self._count, 1)
            self._squares += squares + count * shift**2 * (1 - share)
            self._mean += shift * share
        self._low = np.fmin(self._low, np.fmin.reduce(values, axis=1))
        self._high = np.fmax(self._high, np.fmax.reduce(values, axis=1))

    @property
    def nonfinite(self) -> int:
        return int(self._seen * len(self._count) - self._count.sum())

    def sample(self) -> np.ndarray:
        return np.concatenate(self._sample, axis=1)

    def _quantiles(self, quantiles: Sequence[float]) -> np.ndarray:
        sample = self.sample()
        if not sample.size:
            sample = np.full((len(sample), 1), np.nan)
        quantile = np.nanquantile if self.nonfinite else np.quantile
        return quantile(sample, quantiles, axis=1)

    def figures(self, quantiles: Sequence[float]) -> np.ndarray:
        """A row each for min, max, mean and std, and then for the quantiles. NaN where an element had no value."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # for an element with no finite value
            mean = np.where(self._count > 0, self._mean, np.nan)
            std = np.sqrt(self._squares / self._count)
            rows = [self._low, self._high, mean, std]
            if quantiles:
                rows.extend(self._quantiles(quantiles))
            return np.stack(rows)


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
        levels = np.arange(256)
        rows = []
        for counts in self._counts:
            total = counts.sum()
            if not total:
                return np.full((4 + len(quantiles), len(self._counts)), np.nan)
            # Where the min, the max and each quantile would lie if the values were sorted, and the values around that.
            places = np.array([0, 1, *quantiles]) * (total - 1)
            below = counts.cumsum().searchsorted(np.floor(places), side="right")
            above = counts.cumsum().searchsorted(np.ceil(places), side="right")
            low, high, *found = below + (above - below) * (places % 1)
            mean = counts @ levels / total
            std = math.sqrt(counts @ (levels - mean) ** 2 / total)
            rows.append([low, high, mean, std, *found])
        return np.array(rows).T
