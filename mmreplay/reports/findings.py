"""A field's statistics, how they drift, and the values that look wrong: constant, saturated or not finite."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmreplay.reports import images
from mmreplay.reports.moments import Moments
from mmreplay.reports.scanning import Scan, Tally
from mmreplay.values.schema import FLAGS

_SPANS = 150
MOST_LINES = 16  # A field with more elements drifts as one.
_LONG_RUN, _TIMES_USUAL = 100, 20  # A constant stretch has this many steps, and is this many times the usual length.
_NEAR, _SATURATED_SHARE, _LEAST_DISTINCT = 1e-3, 0.25, 16


class Finding(NamedTuple):
    field: str
    kind: str  # "nonfinite", "constant" or "saturated"
    step: int  # the first that has it
    elements: list[int]  # by their places in the flattened field
    text: str


class _Runs:
    """The longest stretch of steps in which each element stays the same."""

    def __init__(self, elements: int) -> None:
        self.steps, self._last = 0, np.zeros(elements)
        self._begun, self._begun_id, self.changes, self.length, self.first = np.zeros((5, elements), np.int64)
        self.value = np.zeros(elements)

    def add(self, ids: np.ndarray, values: np.ndarray) -> None:
        changed = np.concatenate([values[:, :1] != self._last[:, None], values[:, 1:] != values[:, :-1]], axis=1)
        changed[:, 0] |= not self.steps
        places, rows = np.arange(self.steps, self.steps + len(ids)), np.arange(len(values))
        begun = np.maximum.accumulate(np.where(changed, places, self._begun[:, None]), axis=1)
        ends = (places - begun).argmax(axis=1)

        def id_at(place: np.ndarray) -> np.ndarray:
            return np.where(place < self.steps, self._begun_id, ids[np.maximum(place - self.steps, 0)])

        longer = (length := places[ends] - begun[rows, ends] + 1) > self.length
        found = length, id_at(begun[rows, ends]), values[rows, ends]
        for kept, new in zip((self.length, self.first, self.value), found, strict=True):
            kept[longer] = new[longer]
        self._begun_id, self._begun, self._last = id_at(begun[:, -1]), begun[:, -1], values[:, -1]
        self.changes, self.steps = self.changes + changed.sum(axis=1), self.steps + len(ids)

    def suspects(self) -> np.ndarray:
        usual = (self.steps - self.length) / np.maximum(self.changes - 1, 1)
        is_long = (self.length >= _LONG_RUN) & (self.length >= _TIMES_USUAL * usual)
        return np.flatnonzero((is_long | (self.length == max(2, self.steps))) & np.isfinite(self.value))


class _Drift:
    """The figures of each of some equal spans of the steps."""

    def __init__(self, steps: int, elements: int) -> None:
        self._size, self._seen, self._lines = math.ceil(steps / _SPANS), 0, elements if elements <= MOST_LINES else 1
        self._span = Moments(0, self._lines, sampled=False)
        self.ids, self._figures = list[int](), list[np.ndarray]()

    def add(self, ids: np.ndarray, values: np.ndarray) -> None:
        cuts = np.arange(-self._seen % self._size or self._size, len(ids), self._size)
        for part, piece in zip(np.split(ids, cuts), np.split(values, cuts, axis=1), strict=True):
            if self._seen % self._size == 0:
                self._end_span()
                self.ids.append(int(part[0]))
            self._span.add(piece.reshape(self._lines, -1))
            self._seen += len(part)

    def _end_span(self) -> None:
        if len(self._figures) < len(self.ids):
            self._figures.append(self._span.figures(()))
            self._span = Moments(0, self._lines, sampled=False)

    def result(self) -> dict[str, Any]:
        """The first id of each span, and each figure shaped (lines, spans)."""
        self._end_span()
        rows = np.array(self._figures).reshape(-1, 4, self._lines).transpose(1, 2, 0)
        return {"ids": self.ids, **dict(zip(("min", "max", "mean", "std"), rows, strict=True))}


class FieldReview:
    """Makes its pass when it is made. An image drifts, and stays constant, by the mean of each of its channels."""

    def __init__(self, scan: Scan, advance: Callable[[int], None]) -> None:
        self._scan, self.key, elements = scan, "/".join(scan.leaf.path), math.prod(scan.shape)
        self._tally, self._runs, drift = Tally(scan), _Runs(elements), _Drift(len(scan.ids), max(1, elements))
        self._first_bad = np.full(elements, -1)
        for ids, values in scan.pieces(advance):
            self._tally.add(values)
            with np.errstate(all="ignore"):
                series = values.mean(axis=2, dtype=np.float64)
            self._runs.add(ids, series)
            drift.add(ids, series)
            if values.dtype.kind == "f" and (bad := ~np.isfinite(values).all(axis=2)).any():
                new = bad.any(axis=1) & (self._first_bad < 0)
                self._first_bad[new] = ids[bad.argmax(axis=1)][new]
        self.statistics, self.drift = self._tally.result(), drift.result()
        checks = () if scan.leaf.path[0] in FLAGS else (self._nonfinite, self._constant, self._saturated)
        self.findings = [finding for check in checks if elements and (finding := check())]

    def _finding(self, kind: str, step: int, elements: np.ndarray, what: str) -> Finding:
        name, shape = self.key, self._scan.shape
        if len(elements) < math.prod(shape):
            places = (np.unravel_index(element, shape) for element in elements[:6])
            listed = ", ".join(f"[{', '.join(map(str, place))}]" for place in places)
            name += (
                (" " if len(elements) > 1 else "") + listed + f" and {len(elements) - 6:,} more" * (len(elements) > 6)
            )
        return Finding(self.key, kind, int(step), elements.tolist(), f"{name} {what}")

    def _nonfinite(self) -> Finding | None:
        if not len(elements := np.flatnonzero(self._first_bad >= 0)):
            return None
        count, step = self.statistics["nonfinite"], self._first_bad[elements].min()
        what = f"has {count:,} NaN or infinite value{'s' * (count > 1)}, first at step {step}"
        return self._finding("nonfinite", step, elements, what)

    def _constant(self) -> Finding | None:
        if not len(elements := (runs := self._runs).suspects()):
            return None
        earliest = elements[runs.first[elements].argmin()]
        step, share = runs.first[earliest], runs.length[earliest] / runs.steps
        is_one_number = len(set(runs.value[elements])) == 1 and not images.is_image(self._scan.leaf)
        value = f" at {runs.value[earliest]:.6g}" if is_one_number else ""
        extent = "throughout" if share == 1 else f"for {100 * share:.3g}% of the steps"
        return self._finding("constant", step, elements, f"is constant{value} from step {step}, {extent}")

    def _saturated(self) -> Finding | None:
        """Floats that are often at their own bounds. Zero is no bound. Only an action may have just a few values."""
        leaf, moments = self._scan.leaf, self._tally.moments
        if leaf.dtype.kind in "biu" or images.is_image(leaf) or not isinstance(moments, Moments):
            return None
        low, high = (np.reshape(self.statistics[name], (-1, 1)) for name in ("min", "max"))

        def at_bound(values: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                margins = (_NEAR * np.minimum(high - low, np.abs(bound)) for bound in (low, high))
                return (values <= low + next(margins)) & (low != 0) | (values >= high - next(margins)) & (high != 0)

        sample = moments.sample()
        shares = at_bound(sample).sum(axis=1) / max(1, sample.shape[1])
        elements = np.flatnonzero((shares >= _SATURATED_SHARE) & (low < high)[:, 0] & (sample.shape[1] >= _LONG_RUN))
        if leaf.path[0] != "action":
            elements = np.array([e for e in elements if len(np.unique(sample[e])) >= _LEAST_DISTINCT], np.int64)
        if not len(elements):
            return None
        hits = (ids[at_bound(values[..., 0])[elements].any(axis=0)] for ids, values in self._scan.pieces())
        step = next((ids[0] for ids in hits if len(ids)), self._scan.ids[0])
        bounds = f"{low[elements].min():.4g} or {high[elements].max():.4g}"
        what = f"is saturated at {bounds} in {shares[elements].mean():.0%} of the steps, first at step {step}"
        return self._finding("saturated", step, elements, what)


def findings_of(reviews: list[FieldReview]) -> list[Finding]:
    """Those of next_obs are left out where obs has the same kind, as it repeats obs."""
    found = [finding for review in reviews for finding in review.findings]
    known = {(f"next_{finding.field}", finding.kind) for finding in found if finding.field.split("/")[0] == "obs"}
    return [finding for finding in found if (finding.field, finding.kind) not in known]
