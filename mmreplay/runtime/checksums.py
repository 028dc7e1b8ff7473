"""crc32c, from whichever library has it compiled."""

import warnings
from collections.abc import Callable


def _choose() -> Callable[[bytes], int]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        import google_crc32c
    if google_crc32c.implementation == "c":
        return google_crc32c.value
    try:
        import crc32c as other_library  # It also has a build for free-threaded Python.
    except ImportError:
        warnings.warn("checksums are computed in Python, which is very slow. Run: pip install crc32c", stacklevel=1)
        return google_crc32c.value
    return other_library.crc32c


crc32c = _choose()
