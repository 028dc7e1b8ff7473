"""The frames and values of the episodes that the page plays, within a fixed size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmreplay.reports import images, scanning
from mmreplay.reports.findings import MOST_LINES
from mmreplay.values.schema import FLAGS, Leaf
from mmreplay.values.wording import listed

_FRAME_BYTES, _NUMBERS, _TEXT_CHARACTERS = 10 << 20, 400_000, 200_000  # for all the episodes together
_MOST_CAMERAS, _MOST_PLOTS, _MOST_TEXTS, _SIDE = 12, 8, 4, 400
_TEXT_LENGTH, _TRIALS = 200, 5
_PIECE_BYTES = 16 << 20


def _key(leaf: Leaf) -> str:
    return "/".join(leaf.path)


class Players:
    def __init__(
        self, read: scanning.Read, leaves: Sequence[Leaf], episodes: list[np.ndarray], notes: list[str]
    ) -> None:
        self._read, self._notes = read, notes
        cameras = images.cameras(list(leaves))
        others = [x for x in leaves if x.path[0] not in ("next_obs", *FLAGS) and x.nbytes and not images.is_image(x)]
        order = {"reward": 0, "action": 1, "obs": 2}
        plots = sorted(filter(scanning.is_numeric, others), key=lambda leaf: order.get(leaf.path[0], len(order)))
        texts = [leaf for leaf in others if leaf.dtype.hasobject]
        self._cameras, self._plots, self._texts = cameras[:_MOST_CAMERAS], plots[:_MOST_PLOTS], texts[:_MOST_TEXTS]
        left = [*cameras[_MOST_CAMERAS:], *plots[_MOST_PLOTS:], *texts[_MOST_TEXTS:]]
        if episodes and left:
            notes.append(f"The player leaves out {listed(map(_key, left))}. Choose with --fields")
        if episodes and (wide := [_key(leaf) for leaf in self._plots if math.prod(leaf.shape) > MOST_LINES]):
            notes.append(f"The player plots the first {MOST_LINES} elements of {listed(wide)}")
        if episodes and any(max(leaf.shape) > _SIDE for leaf in self._cameras):
            notes.append(f"The player's pictures are scaled down to {_SIDE} pixels")
        self._shares = self._share_out(episodes)
        self.scans = [scanning.Scan(leaf, ids, read) for ids in episodes for leaf in self._cameras]

    @staticmethod
    def _share_out(episodes: list[np.ndarray]) -> dict[int, float]:
        """Each episode's share of the room, by its first step. A short one needs less, and a long one gets more."""
        weights = {int(ids[0]): math.sqrt(len(ids)) for ids in episodes}
        return {first: weight / sum(weights.values()) for first, weight in weights.items()}

    def _values(self, leaf: Leaf, ids: np.ndarray, keep: Callable[[np.ndarray], Any]) -> list[Any]:
        """``keep`` of each piece of the values. A step that is evicted meanwhile takes those of the next."""
        size, kept = max(1, _PIECE_BYTES // leaf.nbytes), []
        for wanted in (ids[at : at + size] for at in range(0, len(ids), size)):
            found, values = self._read(leaf, wanted)
            values = values if len(found) else np.zeros((1, *leaf.shape), values.dtype)
            kept.append(keep(values[np.minimum(found.searchsorted(wanted), len(values) - 1)]))
        return kept

    def _pictures(self, leaf: Leaf, ids: np.ndarray) -> list[str]:
        scale = (0.0, 0.0)
        if leaf.dtype != np.uint8:
            scale = images.levels(np.array(self._values(leaf, ids, images.levels), float))

        def encode(values: np.ndarray) -> list[str]:
            return [images.data_url(images.newest(leaf, value, scale), _SIDE) for value in values]

        return [url for urls in self._values(leaf, ids, encode) for url in urls]

    def _stride(self, ids: np.ndarray, share: float) -> int:
        """How many steps apart the pictures must be, judged by a few of them."""
        trial = ids[np.unique(np.linspace(0, len(ids) - 1, _TRIALS).astype(int))]
        each = sum(np.mean(list(map(len, self._pictures(leaf, trial)))) for leaf in self._cameras)
        return max(1, math.ceil(len(ids) * each / (share * _FRAME_BYTES)))

    def _text(self, leaf: Leaf, ids: np.ndarray, share: float) -> dict[str, Any]:
        """The text, at each place where it changes."""
        texts = [" | ".join(row) for rows in self._values(leaf, ids, lambda v: v.reshape(len(v), -1)) for row in rows]
        changes = [(at, text[:_TEXT_LENGTH]) for at, text in enumerate(texts) if not at or text != texts[at - 1]]
        stride = math.ceil(sum(len(text) + 8 for _, text in changes) * len(self._texts) / (share * _TEXT_CHARACTERS))
        if stride > 1 or max(map(len, texts)) > _TEXT_LENGTH:
            self._note(f"The player shortens or skips some of the texts of {_key(leaf)!r}")
        return {"key": _key(leaf), "changes": changes[::stride]}

    def _note(self, note: str) -> None:
        self._notes += [note] * (note not in self._notes)

    def of(self, every: np.ndarray, advance: Callable[[int], None]) -> dict[str, Any]:
        share, lines = self._shares[int(every[0])], sum(min(MOST_LINES, math.prod(x.shape)) for x in self._plots)
        ids = every[:: (step := math.ceil(len(every) * (lines + 1) / (share * _NUMBERS)))]
        stride, cameras, plots = self._stride(ids, share), [], []
        for count, what in ((step, "values"), (step * stride * bool(self._cameras), "pictures")):
            if count > 1:
                self._note(f"For the episode at step {every[0]}, the player has the {what} of one step in {count:,}")
        for leaf in self._cameras:
            cameras.append({"key": _key(leaf), "frames": self._pictures(leaf, ids[::stride])})
            advance(len(every) * math.prod(leaf.shape))
        for leaf in self._plots:
            values = np.concatenate(
                self._values(leaf, ids, lambda v: v.reshape(len(v), -1)[:, :MOST_LINES].astype(float))
            )
            names = [
                f"[{', '.join(map(str, at))}]" if at else ""
                for at, _ in zip(np.ndindex(leaf.shape), values.T, strict=False)
            ]
            plots.append({"key": _key(leaf), "elements": names, "lines": values.T, "stepped": leaf.dtype.kind in "biu"})
        texts = [self._text(leaf, ids, share) for leaf in self._texts]
        return {"ids": ids, "step": step, "stride": stride, "cameras": cameras, "plots": plots, "texts": texts}
