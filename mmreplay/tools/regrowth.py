"""A store's shards are sized for its first capacity. This gives it larger ones when it is to hold many times that."""

import warnings
from pathlib import Path

from mmreplay.errors import DamageError, MMReplayWarning, StorageError
from mmreplay.fields import sizing
from mmreplay.store import Contents, Manifest, manifest, opening
from mmreplay.tools import copying, destinations

_MOST_SHARDS = 512  # of one array, in a full store
_LEAST_GAIN = 4
_MOST_BYTES = 2 << 30  # before compression. Copying more would hold up the start of a run.


def _is_outgrown(stored: Manifest, capacity: int) -> bool:
    if stored.schema is None or capacity <= stored.capacity:
        return False
    choices = {key: array.spec.choice for key, array in stored.arrays.items()}
    wanted = sizing.new_arrays(stored.schema, capacity, 0, choices)
    sizes = (
        (array.spec.shard_rows, wanted[key].spec.shard_rows) for key, array in stored.arrays.items() if key in wanted
    )
    return any(capacity > _MOST_SHARDS * rows and better >= _LEAST_GAIN * rows for rows, better in sizes)


def _rewrite(contents: Contents, capacity: int) -> str | None:
    """Needs the writer's lock. Returns what stood in the way, if anything did."""
    stored, steps = manifest.read(contents.root), contents.steps
    assert stored.schema is not None
    if steps.count() < steps.stop - steps.start:
        return "it has dropped episodes"
    if steps.count() * stored.schema.step_bytes > _MOST_BYTES:
        return "that would take a while"
    try:
        with destinations.replacing(contents.root, stored) as partial:
            copying.write_copy(partial, stored, [contents], None, sized_for=capacity)
            contents.release()
    except (StorageError, DamageError) as error:
        return str(error)
    return None


def fit(root: Path, asked: Manifest) -> None:
    """For a writer that is about to resume. Nothing changes but the sizes of the files, and that atomically."""
    if not manifest.is_store(root) or not _is_outgrown(manifest.read(root), asked.capacity):
        return
    lock, contents = opening.open_locked(root, asked)
    with lock:
        obstacle = _rewrite(contents, asked.capacity)
    if obstacle:
        warnings.warn(
            f"{root} was made for far fewer steps, and will have many small files, which slows it down. It was not "
            f"rewritten now: {obstacle}. After this run, use: mmreplay compact {root}",
            MMReplayWarning,
            stacklevel=3,
        )
