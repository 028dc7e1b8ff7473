"""From another project's files into a store."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import checks, limits, trees
from mmreplay.casting import squeezed
from mmreplay.errors import ArgumentError, EmptyError, MMReplayError, StorageError, StoreExistsError, StoreNotFoundError
from mmreplay.fields import choices
from mmreplay.formats import catalog
from mmreplay.formats.common import stacking
from mmreplay.formats.common.source import REWARD, Job, Piece, Source, Transfer, counted, listed
from mmreplay.kernel.interface import EPISODE, T
from mmreplay.schema import STANDARD, Schema
from mmreplay.settings import Settings
from mmreplay.store import Manifest, Progress, StrPath, adding, editing, manifest, opening, store
from mmreplay.tools import placing


@contextmanager
def _reading(path: Path, format: str | None) -> Iterator[None]:
    """A damaged file can make the libraries that parse it raise anything."""
    try:
        yield
    except MMReplayError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and error.filename:
            raise StorageError(error.errno, f"cannot read {error.filename}: {error.strerror}") from error
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ArgumentError(f"cannot read {path}{f' as {format}' if format else ''}: {reason:.300}") from error


def _guarded(pieces: Iterator[Piece], path: Path, format: str) -> Iterator[Piece]:
    with _reading(path, format):
        yield from pieces


def _add(target: store.Store, piece: Piece) -> None:
    values, schema = dict(piece.values), target.contents.schema
    for leaf in schema.leaves if schema else ():  # A column of (N, 1) fits a store of scalars, and the other way round.
        if (value := values.get(leaf.path)) is not None and squeezed(value.shape[1:]) == squeezed(leaf.shape):
            values[leaf.path] = value.reshape(len(value), *leaf.shape)

    def arguments(rows: slice) -> tuple[list[Any], dict[str, Any] | None]:
        fields = trees.build((path, value[rows]) for path, value in values.items())
        return [fields.pop(name, None) for name in STANDARD], fields or None

    if piece.envs == 1:
        adding.extend(target, *arguments(slice(None)), 0, piece.first, None)
        return
    for at in range(0, len(next(iter(values.values()))), piece.envs):
        adding.add_batch(target, *arguments(slice(at, at + piece.envs)), None, None, None, None)


def _fill(
    root: Path, asked: Manifest, source: Source, meta: dict[str, Any] | None, progress: Progress | None
) -> tuple[int, int]:
    """Add every step in one commit, or none. Returns how many steps and episodes of them the store then has."""
    target = store.writer(root, asked, None)
    try:
        target.adviser.mute("resets", "unshifted", "unstacked")  # The caller does not choose the arguments of add.
        before = target.contents.steps.stop
        for piece in source.pieces:
            _add(target, piece)
            if progress is not None:
                progress(target.contents.steps.stop - before, source.steps)
        for row, labels in source.labels:
            if (
                last := before + checks.whole("a label's row", row, 0, source.steps - 1)
            ) >= target.contents.steps.start:
                episode = int(target.contents.steps.column(EPISODE, np.array(last)))
                editing.label(target, episode, checks.labels(labels))
        target.commit(meta or None, whole=True)
        steps = target.contents.steps
        start = max(before, steps.start)
        starts = sum(int((steps.ring.read(a, b, T) == 0).sum()) for a, b in steps.spans(start))
        return steps.stop - start, starts + bool(steps.column(T, np.array([start]))[0])
    finally:
        target.close(commit=False)


def _settings(source: Source, frame_stack: Any, stack_axis: Any, notes: list[str]) -> Settings:
    first = next(source.pieces)
    source.pieces, dtypes = chain([first], source.pieces), {}
    if source.record is not None:  # An undeclared reward of integers would become float64.
        whole = {p: v.dtype for p, v in first.values.items() if p[:1] == REWARD and v.dtype.kind not in "fc"}
        dtypes = trees.build(whole.items())
    if frame_stack is not None:
        return Settings.checked(frame_stack, 0 if stack_axis is None else stack_axis, dtypes)
    stacks, source.pieces = stacking.detect(source.pieces)
    stacks |= stacking.recorded(source.record, first) if source.record else {}
    for path, (frames, axis) in stacks.items():
        notes.append(
            f"{trees.label(path)} is a stack, stored a frame at a time: frame_stack={frames}, stack_axis={axis}"
        )
    return Settings.checked(*stacking.settings(stacks), dtypes)


def _without_new_text(pieces: Iterator[Piece], schema: Schema, notes: list[str]) -> Iterator[Piece]:
    """A store with no place for some text still takes the rest of a file."""
    left_out: set[str] = set()
    for piece in pieces:
        for path in [path for path, v in piece.values.items() if v.dtype.kind in "OUT"]:
            if path not in schema.by_path:
                left_out.add(trees.label(path))
                del piece.values[path]
        yield piece
    if left_out:
        notes.append(f"Left out {listed(sorted(left_out))}: the store has no such text. To keep it, see add_field")


def _append(
    root: Path, source: Source, capacity: int | None, layout: Any, notes: list[str], progress: Progress | None
) -> tuple[int, int]:
    """``layout`` has the caller's frame_stack, stack_axis and codec."""
    stored, (*stack, codec) = manifest.read(root), layout
    wanted = stored.stop - stored.start + source.steps
    asked = replace(stored, capacity=capacity or min(limits.CAPACITY, max(stored.capacity, wanted)))
    if stack[0] is not None or (stored.schema is None and stored.settings.frame_stack == 1):
        asked = replace(
            asked, settings=replace(_settings(source, stack[0], stack[1], notes), dtypes=stored.settings.dtypes)
        )
    asked = replace(asked, settings=replace(asked.settings, codecs=codec))
    if stored.schema is not None:
        source.pieces = _without_new_text(source.pieces, stored.schema, notes)
    try:
        counts = _fill(root, asked, source, None, progress)
    except BaseException:
        with suppress(MMReplayError):  # Opening clears the files that were not committed, now or the next time.
            opening.open_locked(root, None)[0].release()
        raise
    if asked.capacity > stored.capacity:
        notes.append(f"The capacity grew from {stored.capacity:,} to {asked.capacity:,}")
    if wanted > asked.capacity:
        notes.append(f"Evicted the oldest {counted(wanted - asked.capacity, 'step')} to stay within the capacity")
    return counts


def _lossy_notes(commit: Manifest) -> Iterator[str]:
    for leaf, array in choices.mapped_arrays(commit.schema).items() if commit.schema else ():
        if (codec := commit.arrays[array.name].spec.codec).lossy:
            yield f"{leaf.label} is stored as {codec.label}, which is lossy: its pixels are not exactly the source's"


def _checked_rename(rename: Any) -> dict[str, str | None]:
    pairs = rename.items() if isinstance(rename, Mapping) else [] if rename is None else [(None, None)]
    if not all(isinstance(old, str) and isinstance(new, str | None) for old, new in pairs):
        raise ArgumentError(f"rename: got {rename!r:.80}, expected a dict such as {{'img': 'obs', 'debug': None}}")
    return dict(rename or {})


def import_from(
    source: StrPath,
    path: StrPath,
    *,
    format: str | None = None,
    append: bool = False,
    force: bool = False,
    capacity: int | None = None,
    rename: Mapping[str, str | None] | None = None,
    frame_stack: int | Mapping[str, Any] | None = None,
    stack_axis: int | Mapping[str, Any] | None = None,
    codec: str | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Transfer:
    """Read another project's file or folder into the store at ``path``, a few steps at a time. All of it, or nothing.

    Args:
        source: The file or folder to read.
        path: The store's folder.
        format: Detected from the contents unless given.
        append: Add to the store if there is one.
        force: Replace the store if there is one.
        capacity: By default the source's own, or enough for every step. With a smaller one, the newest steps stay.
        rename: Fields for the source's arrays, as in ``{"img": "obs/pixels"}``. None leaves an array out.
        frame_stack, stack_axis: As for ReplayBuffer. Detected from the first steps unless given.
        codec: As ``codecs`` for ReplayBuffer. By default, nothing is lost.
        progress: Called now and then with the work done, and all that there is.

    Returns the ``format``, the numbers of ``steps`` and ``episodes``, and ``notes`` on what was left out or filled in.
    """
    origin, root = opening.as_root(source), opening.as_root(path)
    checks.one_of("format", format, *catalog.READERS, None)
    capacity = None if capacity is None else checks.whole("capacity", capacity, 1)
    choices.require(codec := choices.checked(codec, "codec"))
    if append and force:
        raise ArgumentError("--append adds to a store and --force replaces it. Choose one")
    if stack_axis is not None and frame_stack is None:
        raise ArgumentError("--stack-axis needs --frame-stack. Leave out both to have them detected")
    if not origin.exists():
        raise StoreNotFoundError(f"{origin} does not exist")
    if not origin.is_file() and not origin.is_dir():
        raise ArgumentError(f"{origin} is not a file or a folder. Save the data to a file first")
    if (origin / "_writer").is_dir() and manifest.is_store(origin):
        raise ArgumentError(f"{origin} is an mmreplay store already. Use merge, or compact with --out")
    placing.check_apart(root, origin)
    if (exists := manifest.is_store(root)) and not (append or force):
        raise StoreExistsError(f"{root} already holds a store. Add to it with --append, or replace it with --force")
    with ExitStack() as cleanup:
        job = Job(_checked_rename(rename), cleanup)
        with _reading(origin, None):
            format = format or catalog.detect(origin)
        if format not in catalog.READERS:
            raise ArgumentError(f"{origin} is a {format} file, which can be exported but not imported")
        with _reading(origin, format):
            found: Source = catalog.READERS[format].read(origin, job)
        if not found.steps:
            raise EmptyError(". ".join([f"{origin} has no steps to import", *job.notes]))
        with _reading(origin, format):
            found.labels += [(row, labels) for row, labels in found.record.labels] if found.record else []
        found.pieces = _guarded(found.pieces, origin, format)
        if exists and append:
            steps, episodes = _append(root, found, capacity, (frame_stack, stack_axis, codec), job.notes, progress)
        else:
            with placing.destination(root, [origin], force) as partial:
                settings = replace(_settings(found, frame_stack, stack_axis, job.notes), codecs=codec)
                size = capacity or min(limits.CAPACITY, max(found.steps, found.capacity))
                asked = Manifest(size, settings, dict(checks.generator(None).bit_generator.state))
                meta = checks.meta(found.record.meta if found.record else found.meta)
                steps, episodes = _fill(partial, asked, found, meta, progress)
            if steps < found.steps:
                job.notes.append(f"Kept the newest {steps:,} of {found.steps:,} steps to stay within the capacity")
    job.notes += _lossy_notes(manifest.read(root))
    if steps >= 16 and episodes > steps * 0.9:
        job.notes.append(
            "Nearly every step is an episode of its own, as when rows are shuffled or environments take turns. "
            "Single steps are exact, but n-step returns and sequences will be one step long"
        )
    return Transfer(format, steps, episodes, job.notes)
