"""The paths that a caller passes."""

import os
from pathlib import Path
from typing import Any

from mmreplay.disk import fs
from mmreplay.errors import ArgumentError

StrPath = str | os.PathLike[str]


def as_root(path: Any) -> Path:
    """An absolute path, so that a later change of directory does not matter."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"path: got {path!r}, expected the path of a folder")
    if "://" in text:
        raise ArgumentError(f"path: got the URL {text!r}, expected a folder on a mounted file system")
    with fs.reporting("find", Path(text)):
        root = Path(os.path.realpath(os.path.expanduser(text)))
        root.exists()  # Raises for a name that is too long, or a folder that may not be entered.
    return root
