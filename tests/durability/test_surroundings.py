"""Machines that are not as expected: with odd file systems, or with Blosc's variables set."""

import errno
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
from numcodecs import blosc

import mmreplay
from mmreplay.disk import fs
from tests.durability.workloads import filled


def test_blosc_variables_do_not_change_what_is_written(path, both_paths, monkeypatch):
    for name, value in {"SHUFFLE": "BITSHUFFLE", "COMPRESSOR": "zstd", "TYPESIZE": "8", "BLOCKSIZE": "512"}.items():
        monkeypatch.setenv(f"BLOSC_{name}", value)
    monkeypatch.setattr(blosc, "use_threads", True)
    frames = np.arange(100, dtype=np.uint8)[:, None, None] + np.eye(84, dtype=np.uint8)
    with mmreplay.ReplayBuffer(path, 1000) as buffer:
        buffer.extend(frames)
    np.testing.assert_array_equal(mmreplay.open(path).get(range(100)).obs, frames)


@contextmanager
def mounted(folder, *options):
    """Another way into a folder, through FUSE, which renames a file that is deleted while it is open."""
    (mount := folder / "mount").mkdir()
    (folder / "real").mkdir(exist_ok=True)
    command = ["bindfs", *options, folder / "real", mount]
    if not shutil.which("bindfs") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs bindfs, and the right to mount it")
    try:
        yield mount / "store"
    finally:
        subprocess.run(["fusermount", "-uz", mount], check=True)


def compact_beside_a_reader(store):
    version = filled(store)
    with mmreplay.open(store) as reader:
        mmreplay.compact(store)
        mmreplay.open(store, "r+").close()
        version.check(reader)
    with mmreplay.open(store, "r+") as again:
        version.check(again)


def test_compacting_through_fuse(tmp_path):
    with mounted(tmp_path) as store:
        compact_beside_a_reader(store)
        time.sleep(0.5)  # FUSE learns of a closed file a little later.
        mmreplay.open(store, "r+").close()
        assert len(list(store.glob("data_*"))) == 1


def test_compacting_where_deleted_files_linger(path, monkeypatch):
    def rename_instead(file):
        if os.path.basename(file).startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        os.rename(file, os.path.join(os.path.dirname(file), f".nfs{os.urandom(8).hex()}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", rename_instead)
        compact_beside_a_reader(path)
    mmreplay.open(path, "r+").close()
    assert len(list(path.glob("data_*"))) == 1 and not list(path.glob("*/tmp-*"))


def test_a_mount_with_direct_io(tmp_path, both_paths):
    with mounted(tmp_path, "-o", "direct_io") as store:
        version = filled(store)
        with mmreplay.open(store) as reader:
            version.check(reader)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_compacting_out_of_a_read_only_store(number, path, tmp_path, monkeypatch):
    version, lock = filled(path), fs.lock

    def refusing(file, note):
        with fs.reporting("lock", file):
            if file.is_relative_to(path):
                raise OSError(number, os.strerror(number))
        return lock(file, note)

    monkeypatch.setattr(fs, "lock", refusing)
    with pytest.raises(mmreplay.StorageError, match="cannot lock"):
        mmreplay.compact(path)
    mmreplay.compact(path, tmp_path / "copy")
    version.check(mmreplay.open(tmp_path / "copy"))
