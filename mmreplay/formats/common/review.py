"""A look at the steps as they pass, for signs that the source was not what it was taken for."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from mmreplay.formats.common import columns
from mmreplay.formats.common.source import TERMINATED, TRUNCATED, ImportStream, Piece, twin
from mmreplay.values import trees

_WATCHED_ROWS, _WATCHED_NUMBERS = 200_000, 32  # of the observations, for jumps
_FEWEST_ROWS = 4  # that make a run of zeros, an interval between jumps, or an episode that should have ended
_MANY_STEPS = 16


def _runs(flags: np.ndarray) -> np.ndarray:
    """(n, 2): the start and the stop of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _interval(values: np.ndarray, t: np.ndarray) -> int | None:
    """The number of steps after which these values jump, again and again. ``t`` is each row's place in its episode."""
    change = np.abs(np.diff(values, prepend=values[:1])) * (t > 0)
    around = np.maximum(np.append(0, change[:-1]), np.append(change[1:], 0))
    jumps = np.flatnonzero((change > 6 * np.median(change)) & (change > 3 * around))
    gaps = np.minimum(np.diff(jumps, prepend=0), t[jumps])
    if len(jumps) < 2 or (length := Counter(gaps.tolist()).most_common(1)[0][0]) < _FEWEST_ROWS:
        return None
    hits, places = (t[jumps] % length == 0).sum(), ((t % length == 0) & (t > 0)).sum()
    return length if hits >= max(2, 0.8 * places, len(jumps) / 2) else None


class ImportReview:
    """It finds the episodes by the rule that the store goes by, so that a dry run needs no store."""

    def __init__(self, source: ImportStream) -> None:
        self._source, self.steps, self._envs = source, 0, 1
        self._before: dict[trees.Path, np.ndarray] = {}  # the latest step of each environment
        self._flags: list[np.ndarray] = []  # for each piece, (3, steps): starts, ends, and is all zeros
        self._watched: list[np.ndarray] = []
        self._is_wide = False
        source.pieces = map(self._watch, source.pieces)

    def _starts(self, piece: Piece, ended: np.ndarray) -> np.ndarray:
        if piece.first is not None and piece.first.ndim:
            return piece.first
        envs, before = piece.envs, self._before
        starts = np.concatenate([before.get(TERMINATED, np.ones(envs, bool)), ended[:-envs]])
        self._before = {TERMINATED: ended[-envs:]}
        for path, obs in piece.values.items():
            if path[0] == "obs" and (after := piece.values.get(twin(path))) is not None and columns.is_numeric(obs):
                starts[envs:] |= columns.differ(obs[envs:], after[:-envs])
                starts[:envs] |= columns.differ(obs[:envs], before.get(path, obs[:envs]))
                self._before[path] = after[-envs:].copy()
        starts[0] |= piece.first is not None
        return starts

    def _watch(self, piece: Piece) -> Piece:
        steps, ended, blank = piece.steps, np.zeros(piece.steps, bool), np.ones(piece.steps, bool)
        for path, values in sorted(piece.values.items(), key=lambda item: item[1].nbytes):
            ended |= values.reshape(steps) != 0 if path in (TERMINATED, TRUNCATED) else False
            if blank.any() and path[0] not in ("next_obs", "truncated"):
                rows = values[blank] != "" if values.dtype.kind in "OUT" else values[blank]
                blank[blank] = ~rows.reshape(len(rows), values[:1].size).any(axis=1)
        self._flags.append(np.stack([self._starts(piece, ended), ended, blank]))
        obs = [v.reshape(steps, v[0].size) for p, v in piece.values.items() if p[0] == "obs" and v.dtype.kind in "iuf"]
        self._is_wide = sum(values.shape[1] for values in obs) > 1
        if obs and self.steps < _WATCHED_ROWS:
            some = [v[:, :: -(-v.shape[1] // _WATCHED_NUMBERS) or 1] for v in sorted(obs, key=np.size)]
            with np.errstate(over="ignore"):
                self._watched.append(np.hstack(some)[:, :_WATCHED_NUMBERS].astype(np.float32))
        self.steps, self._envs = self.steps + steps, piece.envs
        return piece

    def _by_env(self, values: np.ndarray) -> np.ndarray:
        """With the rows of each environment together."""
        return values.reshape(-1, self._envs, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)

    def episodes(self, newest: int) -> int:
        """How many the newest steps are in."""
        starts = np.concatenate([flags[0] for flags in self._flags])[-newest:]
        return int(starts[self._envs :].sum()) + min(self._envs, len(starts))

    def _jumps(self, starts: np.ndarray) -> int | None:
        if not self._watched:
            return None
        watched = self._by_env(np.concatenate(self._watched))
        rows = np.arange(len(watched))
        t = rows - np.maximum.accumulate(np.where(self._by_env(starts[: len(rows)]), rows, 0))
        with np.errstate(invalid="ignore", over="ignore"):
            found = Counter(filter(None, (_interval(values, t) for values in watched.T)))
        return found.most_common(1)[0][0] if found else None

    def notes(self) -> Iterator[str]:
        starts, ended, blank = np.concatenate(self._flags, axis=1)
        is_found = self._source.episodes is None and self._source.record is None  # not given by the source
        is_flat = is_found and self._envs == 1
        single = self._by_env(starts) & np.append(self._by_env(starts)[1:], True)
        if self.steps >= _MANY_STEPS and single.mean() > 0.9:
            yield (
                "Nearly every step is an episode of its own, as when rows are shuffled or environments take turns. "
                "Single steps are exact, but n-step returns and sequences will be one step long"
            )
        elif is_found and len(runs := _runs(single & self._by_env(ended))) and (np.diff(runs) >= 2).any():
            yield (
                f"There are runs of one-step episodes, {np.diff(runs).sum():,} in all, as the terminal flag is set "
                "in several rows in a row. If it only says that a goal is reached, as in D4RL's mazes, keep it as a "
                "plain field, with an option such as --map terminals=at_goal"
            )
        elif is_found and len(runs := _runs(single)) and (np.diff(runs) >= _FEWEST_ROWS).any():
            yield f"There are runs of up to {np.diff(runs).max():,} one-step episodes: some rows may be out of order"
        if self._source.record is not None:
            return
        if is_flat and self.steps >= _FEWEST_ROWS and not (ended.any() or starts[1:].any()):
            yield (
                f"No episode ends, so all {self.steps:,} steps are one episode. If there were resets, say where: "
                "--episode-length N cuts every N steps, and --map ARRAY=done names a flag"
            )
        if length := self._jumps(starts):
            advice = f". If episodes last that long, pass --episode-length {length}" if is_flat else ""
            yield f"The observations jump every {length:,} steps within an episode, as they would at a reset{advice}"
        runs = _runs(blank)
        if len(runs) and runs[-1, 1] == len(blank) and (count := int(np.diff(runs[-1])[0])) >= _FEWEST_ROWS:
            runs = runs[:-1]
            yield (
                f"The last {count:,} steps are all zeros. If they are the unused rows of a ring, save the number in "
                "use as size beside the arrays, and import again"
            )
        if self._is_wide and (np.diff(runs) >= 2).any():
            yield (
                f"There are {np.diff(runs).sum():,} steps of all zeros, the first at step {runs[0, 0]:,}. "
                "If they are padding, save a flag named used beside the arrays, and import again"
            )
