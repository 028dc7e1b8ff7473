"""Memory maps that hold no file descriptor, unlike those of Python's ``mmap``."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from mmreplay.disk import fs
from mmreplay.errors import DamageError

MOST_MAPS = 20_000  # Linux allows a process 65,530 by default.

_libc = ctypes.PyDLL(None, use_errno=True)  # Keeps the GIL: these calls are shorter than the wait to get it back.
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value
_POPULATE_READ = 22  # Since Linux 5.14: faults pages in, and returns an error where a read would get a SIGBUS.
_UNREADABLE = (errno.EFAULT, errno.EIO, 133)  # the last is EHWPOISON
_addresses: set[int] = set()


def crowded() -> bool:
    return len(_addresses) >= MOST_MAPS


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc.munmap(address, size)


def _map(descriptor: int, size: int, protection: int, flags: int) -> int:
    if (address := _libc.mmap(None, size, protection, flags, descriptor, 0)) == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _addresses.add(address)
    return address


def scratch_copy(path: Path, data: np.ndarray) -> np.ndarray:
    """A copy of an array of bytes that the system can page out, to a file that has this name only for a moment."""
    with fs.scratch_file(path, data.reshape(-1)) as descriptor:
        address = _map(descriptor, data.size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
        memory = (ctypes.c_uint8 * data.size).from_address(address)
        weakref.finalize(memory, _unmap, address, data.size).atexit = False
    return np.ctypeslib.as_array(memory).reshape(data.shape)


class MappedFile:
    """A whole file, which stays readable after it is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        with fs.reading(path) as (descriptor, status):
            if not status.st_size:
                raise DamageError(path, "the file is empty")
            # For a file that is only read, a private map is the same as a shared one, which some FUSE mounts refuse.
            address = _map(descriptor, status.st_size, mmap.PROT_READ, mmap.MAP_PRIVATE)
        self.path, self.address, self.size, self._inode = path, address, status.st_size, status.st_ino
        weakref.finalize(self, _unmap, address, self.size).atexit = False
        _libc.madvise(address, self.size, mmap.MADV_RANDOM)  # A batch wants its chunks, not their neighbours.

    def check_size(self) -> None:
        """Touching a page past the end of a file that shrank would be a SIGBUS."""
        with fs.reporting("read", self.path):
            try:
                status = os.stat(self.path)
            except FileNotFoundError:
                return
        if status.st_ino == self._inode and status.st_size < self.size:
            raise DamageError(self.path, "the file was cut short while it was open")

    def expect(self, start: int, stop: int) -> None:
        """Start bringing a range in from the disk, in large reads."""
        start -= start % mmap.PAGESIZE
        _libc.madvise(self.address + start, stop - start, mmap.MADV_WILLNEED)

    def drop_pages(self) -> None:
        """Stop counting the pages read so far as this process's memory. They stay in the page cache."""
        _libc.madvise(self.address, self.size, mmap.MADV_DONTNEED)

    def read(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.size:
            raise DamageError(self.path, "the file is cut short")
        page = start - start % mmap.PAGESIZE
        if sys.platform != "linux" or _libc.madvise(self.address + page, stop - page, _POPULATE_READ):
            if sys.platform == "linux" and ctypes.get_errno() in _UNREADABLE:
                raise DamageError(self.path, "the file cannot be read: it shrank, or the disk failed")
            self.check_size()  # the next best test, where pages cannot be tried
        return ctypes.string_at(self.address + start, stop - start)
