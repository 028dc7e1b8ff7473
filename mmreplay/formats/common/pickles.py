"""Reads pickles without running them.

Nothing that a pickle names is ever imported or called. Each name on the allow-list stands for an inert class here, and
any other is refused. The bytes of large arrays stay in the file until their rows are asked for.
"""

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import npy
from mmreplay.formats.common.columns import Column

_SMALLEST_LEFT = 512  # Fewer bytes than this are read at once, and not left in the file.
_ENTRIES_AN_ARRAY = 6  # How far back in the memo the tuples that describe an array can lie.
_PLACEHOLDERS = ((0,), (None, (0,), b"b"))  # what NumPy passes to _reconstruct for every array
_INERT = ("stable_baselines3.", "sb3_contrib.", "gymnasium.spaces.", "gym.spaces.", "numpy.random.")


class _Extent(NamedTuple):
    """Where some bytes lie in the file."""

    offset: int
    size: int


class Inert:
    """An instance of some class, as its name and its attributes."""

    kind: ClassVar[str] = ""
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = state[1]
        self.value = self.value.newbyteorder(byte_order)


class Array:
    """A NumPy array. ``data`` is a list if it holds objects."""

    __slots__ = ("data", "dtype", "fortran", "shape")

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, dtype, self.fortran, data = state[-4:]
        self.dtype: np.dtype = dtype.value
        self.data = _as_bytes(data)

    def column(self, file: IO[bytes]) -> Column:
        if self.dtype.hasobject:
            raise ValueError("it holds objects where numbers belong")
        if not isinstance(self.data, _Extent):
            return np.frombuffer(self.data, self.dtype).reshape(self.shape, order="F" if self.fortran else "C")
        if self.data.size != self.dtype.itemsize * np.prod(self.shape, dtype=object):
            raise ValueError(f"an array of shape {self.shape} has {self.data.size:,} bytes")
        return npy.stored(file, self.data.offset, tuple(self.shape), self.dtype, self.fortran)


def _as_bytes(data: Any, encoding: str = "latin1") -> Any:
    return data.encode("latin1") if isinstance(data, str) else data


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str) -> Array:
    array = Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return np.frombuffer(_as_bytes(data), dtype.value)[0]


def _deque(items: Any = (), most: Any = None) -> list[Any]:
    return list(items)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _as_bytes,
    ("builtins", "set"): set,
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "deque"): _deque,
}


def _skipping(size_format: str) -> Callable[[Any], None]:
    """An opcode's handler that gives an _Extent in place of many bytes. Their number comes first, in this format."""

    def load_bytes(self: Any) -> None:
        (size,) = struct.unpack(size_format, self.read(struct.calcsize(size_format)))
        if size < _SMALLEST_LEFT:
            self.append(self.read(size))
            return
        frame = self._unframer.current_frame
        offset = self.file.tell()
        if frame is None:
            self.file.seek(size, io.SEEK_CUR)
        else:  # The whole frame has been read from the file already.
            position = frame.tell()
            frame_size = frame.seek(0, io.SEEK_END)
            offset -= frame_size - position
            frame.seek(position + size)
        self.append(_Extent(offset, size))

    return load_bytes


class _Memo(list[Any]):
    """The objects that a pickle may refer back to. They are numbered in order, so a list will do."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if index > len(self) + 1:  # Python 2 counted from one.
            raise pickle.UnpicklingError("its objects are not numbered in order")
        self.extend([None] * (index + 1 - len(self)))
        super().__setitem__(index, value)


def _build(self: Any) -> None:
    """NumPy makes the tuples that describe an array for that array alone. For a million frames, they add up."""
    state = self.stack[-1]
    pickle._Unpickler.dispatch[pickle.BUILD[0]](self)
    built = self.stack[-1]
    if isinstance(built, Array) and isinstance(built.data, _Extent):
        for index in range(max(0, len(self.memo) - _ENTRIES_AN_ARRAY), len(self.memo)):
            entry = self.memo[index]
            if entry is state or (type(entry) is tuple and entry in _PLACEHOLDERS):
                self.memo[index] = None


class _Unpickler(pickle._Unpickler):
    """The pure-Python one, because its opcodes can be replaced."""

    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        pickle.BINBYTES[0]: _skipping("<I"),
        pickle.BINBYTES8[0]: _skipping("<Q"),
        pickle.BYTEARRAY8[0]: _skipping("<Q"),
        pickle.BUILD[0]: _build,
        pickle.READONLY_BUFFER[0]: lambda self: None,
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.file = file
        self.memo = _Memo()

    def find_class(self, module: str, name: str) -> Any:
        usual_module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        known = (usual_module, name)
        if known == ("numpy", "ndarray"):  # It is only ever an argument of _reconstruct.
            return None
        if known in _ALLOWED:
            target = _ALLOWED[known]
            return lambda *arguments: target(*arguments)  # A pickle can set attributes on what it is given.
        if f"{module}.".startswith(_INERT) or known == ("torch", "device"):
            return type("Inert", (Inert,), {"kind": name})
        raise ArgumentError(
            f"the pickle needs {module}.{name}, which is not on the allow-list of NumPy and replay buffer classes, and "
            "loading it could run code. If you trust it, load it yourself and save its arrays with numpy.savez"
        )


def load(file: IO[bytes]) -> Any:
    try:
        return _Unpickler(file).load()
    except (EOFError, struct.error):
        raise EOFError("the pickle is cut short") from None
