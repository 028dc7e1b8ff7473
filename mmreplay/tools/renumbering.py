"""New ids for steps that are copied without some of their neighbours, or after the steps of another store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmreplay.store.reader import Links


class _LastStep(NamedTuple):
    """Of one environment. With arrays in place of numbers, of several."""

    old_id: int
    new_id: int
    episode: int  # the new one
    t: int


_NO_STEP = _LastStep(-1, 0, 0, 0)


class Renumbering:
    """Gives consecutive new ids to steps, which come in order. One whose predecessor did not come starts an episode.

    ``env_shifts`` has the number to add to the environments of each source. An episode that began below the id
    ``evicted`` keeps its id and its steps' places in it.
    """

    def __init__(self, first_id: int, env_shifts: Sequence[int] = (0,), evicted: int = 0) -> None:
        self.first_id = first_id
        self._next_id = first_id
        self._env_shifts = env_shifts
        self._evicted = evicted
        self._last: dict[int, _LastStep] = {}  # by environment

    def links(self, source: int, ids: np.ndarray, links: Links) -> Links:
        """The new links of the next steps, which have these ids and links in the source with this number."""
        order = np.argsort(links.env, kind="stable")
        shifted = links._replace(env=links.env + self._env_shifts[source])
        by_env = self._links_by_env(ids[order], self._next_id + order, Links(*(column[order] for column in shifted)))
        self._next_id += len(ids)
        new = np.empty((len(Links._fields), len(ids)), np.int64)
        new[:, order] = by_env
        return Links(*new)

    def _links_by_env(self, old_ids: np.ndarray, new_ids: np.ndarray, old: Links) -> Links:
        """For steps that are sorted by environment, so each one's predecessor stands before it, or came earlier."""
        heads = np.flatnonzero(np.diff(old.env, prepend=-1))  # each environment's first step here
        earlier = _LastStep(*np.array([self._last.get(env, _NO_STEP) for env in old.env[heads].tolist()]).T)
        old_before = np.roll(old_ids, 1)
        old_before[heads] = earlier.old_id
        new_before = np.roll(new_ids, 1)
        new_before[heads] = earlier.new_id
        is_linked = (old.prev > 0) & (old_before == old_ids - old.prev)

        # Each step first gets the episode and t that it has unless it follows another of these.
        keeps_episode = old.episode < self._evicted
        follows = is_linked & (old.t != 0) & ~keeps_episode
        episode = np.where(keeps_episode, old.episode, new_ids)
        t = np.where(keeps_episode, old.t, 0)
        episode[heads] = np.where(follows[heads], earlier.episode, episode[heads])
        t[heads] = np.where(follows[heads], earlier.t + 1, t[heads])
        follows[heads] = False

        # The others count on from the nearest step before them that follows none.
        places = np.arange(len(old_ids))
        leaders = np.maximum.accumulate(np.where(follows, 0, places))
        episode = episode[leaders]
        t = t[leaders] + places - leaders

        tails = np.append(heads[1:], len(old_ids)) - 1
        lasts = np.stack([old_ids[tails], new_ids[tails], episode[tails], t[tails]], axis=1).tolist()
        self._last.update(zip(old.env[tails].tolist(), map(_LastStep._make, lasts), strict=True))
        return Links(old.env, episode, t, np.where(is_linked, new_ids - new_before, 0))
