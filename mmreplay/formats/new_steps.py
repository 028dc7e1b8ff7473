"""Adding a source's steps to a store, and telling beforehand how much room they will take."""

import errno
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import StorageError
from mmreplay.fields import choices
from mmreplay.fields.wide import WideField
from mmreplay.formats.common.source import ImportStream, Piece, ahead
from mmreplay.kernel.interface import EPISODE
from mmreplay.store import Manifest, Progress, adding, editing, manifest, store
from mmreplay.tools import regrowth
from mmreplay.values import checks, trees
from mmreplay.values.casting import squeezed
from mmreplay.values.schema import STANDARD, Schema

_SAMPLE_BYTES = 32 << 20
_INDEX_BYTES = 64  # more than a step's links and references take on disk


def _keep_files(target: store.Store, piece: Piece, row: int, ids: np.ndarray) -> None:
    """Have a step's JPEG files stored as they are, unless the caller chose another codec or a quality."""
    contents = target.contents
    for path, files in piece.files.items():
        assert contents.schema is not None
        field = contents.fields[(leaf := contents.schema.by_path[path]).name]
        if (
            isinstance(field, WideField)
            and field.heap.spec.choice == "jpeg"
            and leaf.stack == 1
            and path[0] != "next_obs"
        ):
            field.heap.keep_file(int(field.rows_of(ids).flat[0]), files[row])


def _add(target: store.Store, piece: Piece) -> None:
    values, schema = dict(piece.values), target.contents.schema
    for leaf in schema.leaves if schema else ():  # A column of (N, 1) fits a store of scalars, and the other way round.
        if (value := values.get(leaf.path)) is not None and squeezed(value.shape[1:]) == squeezed(leaf.shape):
            values[leaf.path] = value.reshape(len(value), *leaf.shape)

    def arguments(rows: slice) -> tuple[list[Any], dict[str, Any] | None]:
        fields = trees.build((path, value[rows]) for path, value in values.items())
        return [fields.pop(name, None) for name in STANDARD], fields or None

    if piece.files and piece.first is not None:  # One at a time, as the next step may send this one to be encoded.
        for row in range(piece.steps):
            ids = adding.extend(target, *arguments(slice(row, row + 1)), 0, piece.first[row], None)
            _keep_files(target, piece, row, ids)
    elif piece.envs == 1:
        adding.extend(target, *arguments(slice(None)), 0, piece.first, None)
    else:
        for at in range(0, piece.steps, piece.envs):
            adding.add_batch(target, *arguments(slice(at, at + piece.envs)), None, None, None, None)


def fill(
    root: Path,
    asked: Manifest,
    source: ImportStream,
    meta: dict[str, Any] | None,
    progress: Progress | None,
    like: Schema | None = None,
) -> None:
    """Add every step in one commit, or none. A new store can be given the fields of another, as ``like``."""
    regrowth.fit(root, asked)
    target = store.writer(root, asked, None)
    try:
        target.adviser.mute("resets", "unshifted", "unstacked")  # The caller does not choose the arguments of add.
        before = target.contents.steps.stop
        if like is not None:
            target.define(like)
        for piece in source.pieces:
            _add(target, piece)
            if progress is not None:
                progress(target.contents.steps.stop - before, source.steps)
        steps = target.contents.steps
        for row, labels in source.labels:
            if (last := before + checks.whole("a label's row", row, 0, source.steps - 1)) >= steps.start:
                editing.label(target, int(steps.column(EPISODE, np.array(last))), checks.labels(labels))
        target.commit(meta or None, whole=True)
    finally:
        target.close(commit=False)


def disk_bytes(root: Path) -> int:
    commit = manifest.read(root)
    return sum(file.stat().st_size for stored in commit.arrays.values() for file in commit.files(root).files(stored))


def trial(source: ImportStream, asked: Manifest) -> tuple[int, Manifest]:
    """Store the first steps in a temporary folder. Returns the bytes that all which stay would take, and the commit."""
    pieces, settings = ahead(source, _SAMPLE_BYTES), asked.settings
    steps = sum(piece.steps for piece in pieces)
    if asked.schema is not None and settings.codecs is None:
        arrays = choices.mapped_arrays(asked.schema).items()
        chosen = ((leaf.path, asked.arrays[array.name].spec.choice) for leaf, array in arrays)
        kept = trees.build((path, choice) for path, choice in chosen if path in pieces[0].values)
        settings = replace(settings, codecs=kept or None)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "store")
        fill(
            root,
            Manifest(steps, settings, asked.generator),
            ImportStream(steps, iter(pieces)),
            None,
            None,
            asked.schema,
        )
        return disk_bytes(root) * min(source.steps, asked.capacity) // steps, manifest.read(root)


def check_room(root: Path, source: ImportStream, asked: Manifest) -> None:
    """Refuse an import that cannot fit on the disk. There is no trial if it would fit with no compression."""
    free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
    (first,) = ahead(source, 1)
    step_bytes = sum(value.nbytes for value in first.values.values()) / first.steps + _INDEX_BYTES
    if 2 * step_bytes * min(source.steps, asked.capacity) > free and (size := trial(source, asked)[0]) > free:
        raise StorageError(
            errno.ENOSPC,
            f"the steps would take about {size / 1e6:,.1f} MB, but the disk of {root} has {free / 1e6:,.1f} MB free. "
            "Nothing was changed. Make room, or store less: see --codec, --resize, --capacity and --map",
        )
