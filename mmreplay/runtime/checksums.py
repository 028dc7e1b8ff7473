"""crc32c, from whichever library has it compiled."""

import warnings
from collections.abc import Callable


def _choose() -> Callable[[bytes], int]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        import google_crc32c
    if google_crc32c.implementation != "c":  # as on free-threaded Python
        try:
            return __import__("crc32c").crc32c
        except ImportError:
            warnings.warn("checksums are computed in Python, which is very slow. Run: pip install crc32c", stacklevel=1)
    return google_crc32c.value


crc32c = _choose()
