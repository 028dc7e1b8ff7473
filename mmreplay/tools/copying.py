"""Copying steps into a new store, through the same path that adds them, so that frames are shared and grouped anew."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mmreplay.disk import CODECS, Codec
from mmreplay.index.steps import Steps
from mmreplay.interruptions import repeat_if_interrupted
from mmreplay.kernel.interface import ENV, EPISODE, PREV, T
from mmreplay.schema import Leaf
from mmreplay.store import Contents, Manifest, Progress, manifest, store

_PIECE_BYTES, _PIECE_STEPS = 16 << 20, 1 << 14
_LINKS = (ENV, EPISODE, T, PREV)

# Is given some ids and a function that reads them, and yields those that are to be copied, with their values.
Reader = Callable[[np.ndarray, Callable[[np.ndarray], list[np.ndarray]]], Iterator[tuple[np.ndarray, list[np.ndarray]]]]


def archive_codec(*sources: Contents) -> Codec | None:
    """Zstandard, if these stores all use it. Otherwise a copy's codecs are chosen by its frames."""
    zstd = CODECS["zstd"]
    return zstd if all(any(a.spec.codec is zstd for a in c.commit.arrays.values()) for c in sources) else None


class Renumbering:
    """Gives consecutive new ids to steps, which come in order. One whose predecessor did not come starts an episode.

    ``env_shifts`` has the number to add to the environments of each source.
    """

    def __init__(self, first_id: int, env_shifts: Sequence[int] = (0,)) -> None:
        self.first_id, self._next_id, self._env_shifts = first_id, first_id, env_shifts
        self._last: dict[int, tuple[int, int, int, int]] = {}  # by environment: old id; new id, episode and t

    def links(self, source: int, steps: Steps, ids: np.ndarray) -> np.ndarray:
        rows, envs = [], steps.column(ENV, ids) + self._env_shifts[source]
        columns = (ids, envs, steps.column(T, ids), steps.column(PREV, ids))
        for old, env, old_t, back in zip(*(column.tolist() for column in columns), strict=True):
            before, new_before, episode, t = self._last.get(env, (-1, 0, 0, 0))
            linked = back > 0 and before == old - back
            episode, t = (episode, t + 1) if linked and old_t else (self._next_id, 0)
            rows.append((env, episode, t, (self._next_id - new_before) * linked))
            self._last[env] = old, self._next_id, episode, t
            self._next_id += 1
        return np.array(rows).T


def _read(source: Contents, leaves: tuple[Leaf, ...], ids: np.ndarray) -> list[np.ndarray]:
    return source.swept(source.plan_read(leaves, ids)())


def write_copy(
    root: Path,
    like: Manifest,
    sources: Sequence[Contents],
    codec: Codec | None,
    progress: Progress | None,
    renumbering: Renumbering | None = None,
    reader: Reader = lambda ids, read: iter([(ids, read(ids))]),
) -> None:
    """Make a store with the identity, settings, fields and meta of ``like``, and the newest steps of each source that
    fit its capacity. Without a ``renumbering``, there is one source, and its steps keep their ids."""
    spans = [range(source.steps.start, source.steps.stop)[-like.capacity :] for source in sources]
    first_id, done, below_meta = renumbering.first_id if renumbering else spans[0].start, 0, 0
    empty = replace(like, group=manifest.new_group(), start=0, stop=0, schema=None, arrays={}, meta_id=None)
    target = store.writer(root, empty, None, resume=False)
    try:
        if renumbering is None:
            target.writable().lineage = like.lineage
        for number, (source, span) in enumerate(zip(sources, spans, strict=True)):
            if like.schema is None or source.schema is None:
                continue
            read = partial(_read, source, tuple(source.schema.by_path[leaf.path] for leaf in like.schema.leaves))
            size = int(np.clip(_PIECE_BYTES // max(1, like.schema.step_bytes), 1, _PIECE_STEPS))
            for at in span[::size]:
                for ids, values in reader(piece := np.arange(at, min(at + size, span.stop)), read):
                    if target.appender is None:
                        target.define(like.schema, [value[-1, ...] for value in values], first_id, codec)
                    assert target.appender is not None
                    kept = (source.steps.column(name, ids) for name in _LINKS)
                    links = renumbering.links(number, source.steps, ids) if renumbering else kept
                    mine, theirs = target.contents.priorities, source.priorities
                    with mine.given(theirs.get(ids)) if mine and theirs else nullcontext():
                        target.appender.append_linked(values, dict(zip(_LINKS, links, strict=True)))
                    below_meta += int((ids < (like.meta_id or 0)).sum())
                if progress is not None:
                    progress(done := done + len(piece), sum(map(len, spans)))
            if (priorities := target.contents.priorities) is not None and source.commit.top_priority is not None:
                priorities.catch_up()
                priorities.top = max(priorities.top or 0.0, source.commit.top_priority)
        if like.meta_id is not None:  # It moves with the steps.
            meta_id = min(like.meta_id, first_id + below_meta, target.contents.steps.stop)
            target.state = replace(target.state, meta_id=meta_id)
        target.commit()
    finally:  # No caller has this store, to finish an interrupted close and free its lock.
        repeat_if_interrupted(partial(target.close, commit=False))
