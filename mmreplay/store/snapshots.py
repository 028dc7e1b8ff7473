"""Snapshots: hard links to the files of one commit, which never change."""

import errno
from dataclasses import replace
from pathlib import Path

from mmreplay.disk import ArrayFiles, WriterLock, fs, layout
from mmreplay.errors import ArgumentError, DamageError, EvictedError, StoreExistsError
from mmreplay.store import audit, folder, manifest
from mmreplay.store.manifest import Manifest
from mmreplay.store.store import Store, writer


def link_commit(source: Path, commit: Manifest, target: Path, group: str) -> Manifest:
    """Durably link a commit's files into a group of ``target``. Returns the manifest that would switch to them."""
    linked = replace(commit, group=group)
    if commit.schema is None:
        return linked
    origin, files = commit.files(source), linked.files(target)
    folder.make_group(target, group, [stored.spec.name for stored in commit.arrays.values()])
    for stored in commit.arrays.values():
        for file, link in zip(origin.files(stored), files.files(stored), strict=True):
            if not file.exists():
                raise DamageError(file, "the file is missing")
            fs.link(file, link)
        try:
            shards = ArrayFiles(files, stored)
            for number in stored.shards:
                shards.shard(number).checked()
        except DamageError as error:
            raise DamageError(origin.path / Path(error.file).relative_to(files.path), error.problem) from None
        fs.write_new(files.path / stored.spec.name / layout.METADATA, [stored.spec.metadata(stored.stop)])
        fs.sync_dir(files.path / stored.spec.name)
    return linked


def install(source: Path, commit: Manifest, root: Path, current: Manifest | None) -> None:
    """Atomically make a commit of ``source`` the contents of the store at ``root``, whose lock the caller holds."""
    group = manifest.new_group()
    with folder.removed_on_error(root / group):
        linked = link_commit(source, commit, root, group)
    linked = replace(linked, commit=max(commit.commit, current.commit if current else 0) + 1)
    folder.switch(root, linked)
    folder.recover(root, linked)


def _clone(source: Path, commit: Manifest, target: Path, *, whole: bool = False) -> None:
    with folder.building(target) as partial:
        folder.prepare_scratch(partial)
        folder.switch(partial, link_commit(source, commit, partial, manifest.new_group()))
        if whole and commit.has_patches():
            writer(partial, None, None).close()


def _in_latest_files(root: Path, commit: Manifest) -> Manifest:
    """A reader's commit. The writer deletes its patches, but keeps the rows that they added in later files."""
    if (latest := manifest.read(root)).group != commit.group or latest.commit == commit.commit:
        return commit
    arrays = dict(commit.arrays)
    for key, stored in commit.arrays.items():
        if stored.patches and stored.spec.name == key and (later := latest.arrays.get(key)):
            arrays[key] = stored.within(later) if later.spec == stored.spec else stored
    return replace(commit, arrays=arrays)


def take(store: Store, target: Path) -> None:
    folder.check_outside(target, store.root)
    folder.check_vacant(target)
    if store.committer is None:
        contents = store.readable()
        if contents.is_private:
            raise ArgumentError("a writer's forked child has no commit of its own to link. Call refresh() first")
        commit = contents.commit
        try:
            return _clone(store.root, _in_latest_files(store.root, commit), target, whole=True)
        except OSError as error:
            lost = isinstance(error, DamageError) or error.errno == errno.ENOENT
            if not lost or manifest.read(store.root).commit == commit.commit:
                raise
            raise EvictedError("the writer has moved on from this reader's commit. Call refresh() first") from None
    failures: list[Exception] = []

    def clone(commit: Manifest) -> None:
        try:
            _clone(store.root, commit, target)
        except Exception as error:  # Trouble at the target is no reason for the writer to stop.
            failures.append(error)

    store.commit(then=clone, whole=True)
    if failures:
        raise failures[0]


def restore(snapshot: Path, root: Path) -> None:
    commit = manifest.read(snapshot)
    folder.check_outside(root, snapshot)
    for error in audit.damaged_shards(snapshot, commit):
        raise error
    if not manifest.is_store(root):
        return _clone(snapshot, commit, root)
    with WriterLock(root):
        folder.clear_scratch(root)
        current = manifest.read_any(root)  # Restoring is also the way back from a damaged manifest.
        if current is not None and current.schema is not None and current.store_id != commit.store_id:
            advice = "Remove that, or choose another path"
            raise StoreExistsError(f"{snapshot} is not a snapshot of the store at {root}. {advice}")
        install(snapshot, commit, root, current)
