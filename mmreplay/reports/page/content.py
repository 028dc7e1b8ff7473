"""What the page shows, as JSON for its script."""

import json
import math
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay.reports import images, scanning, summary
from mmreplay.reports.findings import MOST_LINES, FieldReview, findings_of
from mmreplay.reports.page.players import Players
from mmreplay.sampling.step_reader import StepReader
from mmreplay.store import Progress
from mmreplay.values import casting
from mmreplay.values.schema import Leaf
from mmreplay.values.wording import counted, listed

_MOST_POINTS, _MOST_ROWS, _MOST_PLAYED, _MOST_FIELDS = 2000, 5000, 24, 64
_FIELD_NUMBERS, _IMAGE_NUMBERS = 1 << 26, 1 << 28  # Past these, a field is judged by evenly spaced steps.
_LABEL_CHARACTERS, _MOST_LABELS = 80, 8
_MOST_LABEL_BYTES = 2 << 20

Run = tuple[np.ndarray, int]  # consecutive steps, and the id of their episode


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str, most: int = _LABEL_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


class Report:
    """``runs`` are those to play. By default, they are the best, the worst and the newest episode."""

    def __init__(
        self,
        source: StepReader,
        leaves: Sequence[Leaf],
        runs: list[Run] | None,
        fps: float | None,
        progress: Progress | None,
    ) -> None:
        self._source = source
        self._leaves = leaves
        self._runs = runs
        self._fps = fps
        self._progress = progress
        self.notes: list[str] = []
        survey = source.survey()
        self._ledger = survey.table
        self._labels = survey.labels
        self._ids = source.ids()
        self._flagged = survey.table.flagged
        self.steps = len(self._ids)
        self.episodes = len(survey.table.id)

    def _ranked(self) -> np.ndarray:
        """The numbers of the complete episodes with finite returns, or of any if there are none, worst first."""
        book = self._ledger
        finite = np.isfinite(book.total) & book.has_totals
        numbers = np.flatnonzero(finite & book.complete if (finite & book.complete).any() else finite)
        return numbers[np.argsort(book.total[numbers], kind="stable")]

    def _played(self) -> list[tuple[int, str, np.ndarray]]:
        """Each episode's number, why it is played, and its steps."""
        if self._runs is not None:
            if len(self._runs) > _MOST_PLAYED:
                self.notes.append(
                    f"Plays the first {_MOST_PLAYED} of the {len(self._runs):,} episodes that were chosen"
                )
            return [(int(self._ledger.id.searchsorted(id)), "", ids) for ids, id in self._runs[:_MOST_PLAYED]]
        ranked, reasons = self._ranked().tolist(), dict[int, list[str]]()
        picks = {"best": ranked[-1:], "worst": ranked[:1], "newest": range(self.episodes)[-1:]}
        for reason, numbers in picks.items():
            for number in numbers:
                reasons.setdefault(number, []).append(reason)
        if len(reasons) < self.episodes:
            self.notes.append(f"Plays {len(reasons)} of the episodes. Choose others with --episodes or --where")
        steps = {number: self._source.of_episodes(self._ledger.id[number : number + 1]).ids() for number in reasons}
        return [(number, ", ".join(why), steps[number]) for number, why in reasons.items() if len(steps[number])]

    def _curves(self) -> dict[str, Any]:
        """Of the complete episodes, in the order that they began."""
        book = self._ledger
        numbers = np.flatnonzero(book.complete)
        if len(numbers) < self.episodes:
            left = counted(self.episodes - len(numbers), "episode")
            self.notes.append(f"The returns and lengths leave out {left} whose start or end is not stored")
        if len(numbers) > _MOST_POINTS:
            each = len(numbers) / _MOST_POINTS
            self.notes.append(f"Each point of the returns and lengths is the mean of about {each:,.1f} episodes")
        columns = {"lengths": book.length, **({"returns": book.total} if book.has_totals else {})}
        curves = {name: summary.trend(column[numbers], _MOST_POINTS) for name, column in columns.items()}
        return {"episodes": summary.trend(numbers, _MOST_POINTS), **curves}

    def _table(self, played: list[int]) -> list[list[Any]]:
        book, ranked, share = self._ledger, self._ranked(), _MOST_ROWS // 5
        numbers = np.arange(self.episodes)
        if self.episodes > _MOST_ROWS:
            odd, labelled = (
                np.flatnonzero(~np.isfinite(book.total)),
                np.flatnonzero(np.isin(book.id, list(self._labels))),
            )
            parts = [numbers[-share:], ranked[:share], ranked[-share:], odd[:share], labelled[-share:], numbers[played]]
            numbers = np.unique(np.concatenate(parts))
            self.notes.append(
                f"The table has {len(numbers):,} of the {self.episodes:,} episodes: up to {share:,} each of the "
                "newest, best, worst, labelled and not finite. For all of them, run: mmreplay inspect --episodes"
            )
        rows, room, is_cut = [], _MOST_LABEL_BYTES, False
        for number in numbers.tolist():
            labels = [[name, _text(value)] for name, value in self._labels.get(int(book.id[number]), {}).items()]
            shown = [list(map(_shortened, pair)) for pair in labels[: _MOST_LABELS if room > 0 else 0]]
            room, is_cut = room - len(json.dumps(shown)), is_cut or shown != labels
            total = f"{book.total[number]:.6g}" if book.has_totals else ""
            rows.append(
                [number, book.id[number], book.env[number], book.length[number], total, self._end(number), shown]
            )
        if is_cut:
            self.notes.append("Some labels are cut short or left out. For all, run: mmreplay inspect --episodes --json")
        return rows

    def _end(self, number: int) -> str:
        book = self._ledger
        unmarked = "unfinished" if self._flagged else "unflagged"
        end = "terminated" if book.terminated[number] else "truncated" if book.truncated[number] else unmarked
        return end + f", first {book.offset[number]:,} evicted" * bool(book.offset[number])

    def _scans(self) -> list[scanning.Scan]:
        has_obs = any(leaf.path[0] == "obs" for leaf in self._leaves)
        leaves = [
            leaf for leaf in self._leaves if not (has_obs and leaf.path[0] == "next_obs" and images.is_image(leaf))
        ]
        if others := ["/".join(leaf.path) for leaf in leaves if not scanning.is_numeric(leaf) or not leaf.nbytes]:
            self.notes.append(f"Only real numbers have statistics, so there are none of {listed(others)}")
        leaves = [leaf for leaf in leaves if scanning.is_numeric(leaf) and leaf.nbytes]
        if len(leaves) > _MOST_FIELDS:
            self.notes.append(f"Shows {_MOST_FIELDS} of the {len(leaves):,} fields. Choose others with --fields")
        scans = []
        for leaf in leaves[:_MOST_FIELDS]:
            most = _IMAGE_NUMBERS if leaf.dtype == np.uint8 and images.is_image(leaf) else _FIELD_NUMBERS
            scans.append(scan := scanning.Scan(leaf, self._ids, self._source.sweep).thinned(most))
            if len(scan.ids) < self.steps:
                self.notes.append(f"{'/'.join(leaf.path)!r} is judged by {len(scan.ids):,} evenly spaced steps")
        return scans

    def _field(self, leaf: Leaf, shape: tuple[int, ...], review: FieldReview) -> dict[str, Any]:
        figures = np.stack([np.ravel(review.statistics[name]) for name in scanning.FIGURES], axis=1)
        names = [f"[{', '.join(map(str, at))}]" if at else "" for at in np.ndindex(shape)]
        if math.prod(shape) > MOST_LINES:
            self.notes.append(
                f"{review.key!r} drifts as one line, and {MOST_LINES} of its {len(names):,} elements are listed"
            )
        return {
            "key": review.key,
            "type": f"{casting.name_of(leaf.dtype)} {leaf.shape}" + ", by channel" * images.is_image(leaf),
            "elements": names[:MOST_LINES],
            "figures": figures[:MOST_LINES],
            "drift": review.drift,
        }

    def content(self) -> dict[str, Any]:
        played, scans = self._played(), self._scans() if self.steps else []
        players = Players(self._source.sweep, self._leaves, [ids for *_, ids in played], self.notes)
        advance = scanning.advancing([*scans, *players.scans], self._progress)
        reviews = [FieldReview(scan, advance) for scan in scans]
        state, has_obs = self._source.store.manifest, any(leaf.path[0] == "obs" for leaf in self._leaves)
        shown = [
            (scan, r) for scan, r in zip(scans, reviews, strict=True) if not has_obs or scan.leaf.path[0] != "next_obs"
        ]
        fps = self._fps or state.meta.get("fps")
        return {
            "name": posixpath.basename(self._source.store.location),
            "path": self._source.store.location,
            "steps": self.steps,
            "envs": len(np.unique(self._ledger.env)),
            "fps": fps if type(fps) in (int, float) and 0.01 <= fps <= 1000 else 30,  # type: ignore[operator]
            **summary.of_episodes(self._ledger),
            "meta": [
                [_shortened(name), _shortened(_text(value), 200)] for name, value in list(state.meta.items())[:40]
            ],
            "findings": [finding.text for finding in findings_of(reviews)],
            "curves": self._curves(),
            "table": self._table([number for number, *_ in played]),
            "fields": [self._field(scan.leaf, scan.shape, review) for scan, review in shown],
            "players": [{"number": n, "why": why, **players.of(ids, advance)} for n, why, ids in played],
            "notes": self.notes,
        }
