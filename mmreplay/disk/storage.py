"""The one interface through which a store is read. It does not say where the files are, or how long they take to come.

A file is named by its path below the store's root, with slashes, as in "data_1a2b3c4d/step_env/c.0".

Any call but ``Storage.open`` may have to wait for the bytes, so none of the others is made under a store's lock.
"""

from abc import ABC, abstractmethod


class File(ABC):
    """One version of a file, with a place in memory for all its bytes, so that the kernel can read them by address.

    Each call raises DamageError if the file turns out to be missing or unreadable.
    """

    location: str  # for messages

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def address(self) -> int:
        """Of its first byte. The memory lasts as long as this object, and has the bytes that were fetched."""

    @abstractmethod
    def fetch(self, start: int, stop: int) -> None:
        """Make a range of the file readable at its address."""

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """A copy of a range of the file."""

    def drop_pages(self) -> None:  # noqa: B027
        """Stop counting what was read as this process's memory, if that is possible. It stays readable."""


class Storage(ABC):
    """The files of one store."""

    location: str  # of the root, for messages
    is_mapped = False  # True if every byte of an open file is readable at its address, fetched or not.

    @abstractmethod
    def open(self, name: str) -> File:
        """Take hold of a file, without waiting for any of it. Raises DamageError if it is known to be missing."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """The whole of a small file. Raises DamageError if it is missing, or has more than ``limit`` bytes."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing, if it is not one."""

    def exists(self) -> bool:
        """Whether there is anything at the root's location, be it a store or not."""
        return bool(self.names())

    def locate(self, name: str) -> str:
        """A file or folder as messages and errors name it."""
        return f"{self.location}/{name}"

    def name_at(self, location: str) -> str:
        """The inverse of ``locate``."""
        return location.removeprefix(f"{self.location}/")
