"""Rewriting stores whole: compacting one, or merging several."""

import errno
import os
import secrets
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from mmreplay.errors import ArgumentError, MMReplayWarning, StorageError
from mmreplay.fields import choices
from mmreplay.kernel.interface import ENV
from mmreplay.runtime import limits
from mmreplay.sampling.shares import check_alike
from mmreplay.store import Progress, StrPath, opening
from mmreplay.tools import copying, destinations
from mmreplay.values import checks


def compact(
    path: StrPath,
    out: StrPath | None = None,
    *,
    capacity: int | None = None,
    codec: str | Mapping[str, Any] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Rewrite a store without its evicted and dropped steps. It is atomic, and is refused while a writer holds it.

    Ids, episodes, labels, priorities, the generator and meta are kept. But the steps before a dropped one get higher
    ids, which close the gap.

    Args:
        path: The store.
        out: Write a new store here, and leave the original as it is. That may then be read-only.
        capacity: A new capacity. The newest steps that fit are kept.
        codec: Recode, as ``codecs`` says for ReplayBuffer: ``"zstd"`` makes an archive, which is smaller and slower to
            sample. ``"jpeg"`` loses the exact pixels for good. Fields that it says nothing about keep their codecs.
        force: Let ``out`` replace a store.
        progress: Called now and then with the work done, and all that there is.
    """
    root = opening.as_root(path)
    choices.require(codec := choices.checked(codec, "codec"))
    capacity = None if capacity is None else checks.whole("capacity", capacity, 1)
    target = None if out is None else opening.as_root(out)
    with ExitStack() as held:
        try:
            lock, contents = opening.open_locked(root, None)
            held.enter_context(lock)
        except StorageError as error:
            if target is None or error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            contents = opening.latest(root)
        like = contents.commit if capacity is None else replace(contents.commit, capacity=capacity, unlimited=False)
        steps, renumbering = contents.steps, None
        if len(span := copying.newest(steps, like.capacity)) > (kept := min(steps.count(), like.capacity)):
            renumbering = copying.Renumbering(steps.stop - kept, evicted=span.start)
        with (
            destinations.replacing(root, like)
            if target is None
            else destinations.destination(target, [root], force) as partial
        ):
            copying.write_copy(partial, like, [contents], progress, codecs=codec, renumbering=renumbering)
            contents.release()  # Some file systems cannot delete a file that is mapped.


def merge(
    paths: Iterable[StrPath],
    out: StrPath,
    *,
    capacity: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Join the last commits of stores with the same fields, one after another, as the new store ``out``.

    Steps and environments are numbered anew; episodes, labels and priorities are kept. The settings, defaults,
    generator and meta are those of the first store that has steps, with a warning if another's meta differs. A field
    keeps its codec if the stores agree on it, and is lossless if not.

    Args:
        paths: The stores.
        out: The folder of the new one.
        capacity: By default, the sum of theirs.
        force: Let ``out`` replace a store.
        progress: Called now and then with the work done, and all that there is.
    """
    listed = isinstance(paths, Iterable) and not isinstance(paths, str | os.PathLike)
    if not listed or not (roots := [opening.as_root(path) for path in paths]):
        raise ArgumentError(f"paths: got {paths!r}, expected a list of stores")
    target = opening.as_root(out)
    everything = [opening.latest(root) for root in roots]
    sources = [contents for contents in everything if contents.schema]
    check_alike([(os.fspath(contents.root), contents.schema) for contents in sources if contents.schema])
    total = sum(contents.steps.count() for contents in sources)
    summed = min(limits.CAPACITY, sum(contents.commit.capacity for contents in everything))
    unlimited = capacity is None and any(contents.commit.unlimited for contents in everything)
    capacity = checks.whole("capacity", summed if capacity is None else capacity, max(1, total))
    envs = [max(int(t.steps.ring.read(a, b, ENV).max()) for a, b in t.steps.spans(t.steps.start)) + 1 for t in sources]
    if sum(envs) > limits.ENVS:
        raise ArgumentError(f"the stores have {sum(envs):,} environments together, over the limit of {limits.ENVS:,}")
    first = (sources or everything)[0].commit
    alpha = next((contents.commit.alpha for contents in sources if contents.commit.alpha is not None), None)
    like = replace(first, store_id=secrets.token_hex(8), commit=0, capacity=capacity, alpha=alpha)
    like = replace(like, unlimited=unlimited, meta_id=None, notes={})  # The last two speak of ids that are not kept.
    if any(contents.commit.settings.codecs != first.settings.codecs for contents in sources):
        like = replace(like, settings=replace(like.settings, codecs=None))
    renumbering = copying.Renumbering(0, [sum(envs[:number]) for number in range(len(envs))])
    with destinations.destination(target, roots, force) as partial:
        copying.write_copy(partial, like, sources, progress, renumbering=renumbering)
    for contents in everything:
        meta = contents.commit.meta
        if lost := [key for key in meta if key not in first.meta or first.meta[key] != meta[key]]:
            names = ", ".join(map(repr, lost[:12])) + ", ..." * (len(lost) > 12)
            note = f"Left out the meta {names} of {contents.root}: the merged store has that of the first"
            warnings.warn(note, MMReplayWarning, stacklevel=2)
