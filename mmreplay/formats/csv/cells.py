"""What the cells of a CSV column hold. It takes a look at all of them to tell, and a second to convert them."""

import json
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mmreplay.errors import FieldError
from mmreplay.formats.common import columns

_TRUE, _FALSE = ["true", "wahr", "vrai", "verdadero", "vero", "waar"], ["false", "falsch", "faux", "falso", "onwaar"]
_SIGN, _POWER = "[-+−]?", "(?:e[-+−]?[0-9]+)?"
_KINDS = {
    "empty": "",
    "flag": "|".join(_TRUE + _FALSE),
    "whole": rf"{_SIGN}[0-9]{{1,18}}",
    "point": rf"{_SIGN}(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_POWER}|nan|inf|infinity)",
    "comma": rf"{_SIGN}[0-9]*,[0-9]+{_POWER}",
    "grouped": rf"{_SIGN}[0-9]{{1,3}}(?:[.,' \xa0 ][0-9]{{3}})+(?:[.,][0-9]+)?",
    "list": r"(?s:(?:array\(|tensor\()?[\[(][\s\[(]*(?:[-+.0-9\]]|nan|inf|true|false|np\.).*[\])])",
}
_CELL = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()), re.IGNORECASE)
_OTHER = {kind: re.compile(rf"\0(?!(?:{_KINDS[kind]})\0|\Z)", re.IGNORECASE) for kind in ("whole", "point")}
_DOT = re.compile(r"[0-9]\.|\.[0-9]")
_LIKE_THOUSANDS = re.compile(rf"{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")
_WRAPPING = re.compile(r"np\.\w+\(([^()]*)\)|^(?:array|tensor)\((.*?)(?:,\s*\w+=.*)?\)$", re.DOTALL)
_NUMBERS = ("whole", "point", "comma")
Example = tuple[int, str]  # a line, and its cell


def _as_list(cell: str) -> np.ndarray:
    """As JSON, Python, NumPy or PyTorch print one."""
    try:
        return np.array(json.loads(cell))
    except ValueError:
        text = _WRAPPING.sub(lambda match: match[1] or match[2], cell.lower()).replace("(", "[").replace(")", "]")
    text = re.sub(r"[^\s,\[\]]+", lambda match: _json_number(match[0]), text)
    return np.array(json.loads(re.sub(r"(?<=[\w\]])\s+(?=[-\w\[])", ",", re.sub(r",\s*\]", "]", text))))


def _json_number(text: str) -> str:
    return (
        text if text in ("true", "false") else json.dumps(int(text) if text.lstrip("+-").isdecimal() else float(text))
    )


class Survey:
    """One column. ``see`` takes all its cells, and then ``settle`` says what they are."""

    def __init__(self, name: str, file: str) -> None:
        self.name, self._file, self.counts = name, file, Counter[str]()
        self.examples: dict[str, Example] = {}  # also of "dot" and "comma" that cannot be separators of thousands
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype = np.dtype(bool)

    def _note(self, kind: str, line: int, cell: str, count: int = 1) -> None:
        self.counts[kind] += count
        self.examples.setdefault(kind, (line, cell))

    def see(self, lines: list[int], cells: Sequence[str]) -> None:
        text = "\0".join(["", *cells, ""])
        if not _OTHER["whole"].search(text):
            return self._note("whole", lines[0], cells[0], len(cells))
        if "sure dot" in self.examples and not _OTHER["point"].search(text):
            return self._note("point", lines[0], cells[0], len(cells))
        for line, cell in zip(lines, map(str.strip, cells), strict=True):
            kind = (match.lastgroup or "empty") if (match := _CELL.fullmatch(cell)) else "text"
            if kind == "list":
                kind = self._see_list(cell)
            elif mark := "comma" if kind == "comma" else "dot" if kind == "point" and _DOT.search(cell) else "":
                self.examples.setdefault(mark, (line, cell))
                if not _LIKE_THOUSANDS.fullmatch(cell):
                    self.examples.setdefault(f"sure {mark}", (line, cell))
            self._note(kind, line, cell)

    def _see_list(self, cell: str) -> str:
        try:
            values = _as_list(cell)
        except (ValueError, RecursionError):
            return "cut list" if "..." in cell else "bad list" if re.fullmatch(r"[-+\d\s.,;e\[\]()]*", cell) else "text"
        if values.dtype.kind not in "bif" or (cell[0] == "(" and "," not in cell):  # An accountant's (1.5) is -1.5.
            return "text"
        if self.counts["list"] and values.shape != self.shape:
            return "other list"
        self.shape, self.dtype = values.shape, np.result_type(self.dtype, values.dtype)
        return "list"

    def error(self, kind: str, problem: str) -> FieldError:
        line, cell = self.examples[kind]
        return FieldError(f"{self._file}, line {line}: {self.name} is {cell!r:.60}, {problem}")

    def is_text(self, is_needed: bool) -> bool:
        """A standard field is text only if no cell is anything else."""
        others = self.counts.total() - self.counts["text"] - self.counts["empty"]
        return bool(self.counts["text"]) and others <= (0 if is_needed else self.counts["text"])

    def settle(self, is_needed: bool) -> None:
        """Raises FieldError for a cell that is not like the others."""
        counts = self.counts
        if self.is_text(is_needed):
            self.shape, self.dtype = (), columns.TEXT
            return
        problems = {
            "cut list": "which was shortened when it was printed. Save the table again, with lists and not arrays",
            "bad list": "which is not a list of numbers with decimal points",
            "other list": f"but the lists above it have the shape {self.shape}",
            "text": "but the column has numbers. Correct it, or remove the row if it is not a step",
            "grouped": "which has a separator of thousands. Save the numbers without it",
            **dict.fromkeys((*_NUMBERS, "flag") if counts["list"] else (), "but the column has lists"),
        }
        if is_needed or counts["list"] or counts["flag"]:
            problems["empty"] = "but every step needs a value. Fill it in, or remove the row"
        for kind, problem in problems.items():
            if counts[kind]:
                raise self.error(kind, problem)
        if not counts["list"]:
            is_real = counts["point"] or counts["comma"] or counts["empty"]
            self.dtype = np.dtype(np.float64 if is_real else np.int64 if counts["whole"] else bool)

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        if self.dtype == object:
            return np.array(list(map(str.strip, cells)), object)
        if self.counts["list"]:
            return np.array([_as_list(cell.strip()) for cell in cells], self.dtype)
        if self.counts["flag"]:
            words = dict.fromkeys(_TRUE, "1") | dict.fromkeys(_FALSE, "0")
            cells = [words.get(cell.strip().lower(), cell) for cell in cells]
        if self.counts["empty"]:
            cells = [cell.strip() or "nan" for cell in cells]
        cells = "\0".join(cells).replace(",", ".").replace("−", "-").split("\0")
        return np.fromiter(map(float if self.dtype.kind == "f" else int, cells), self.dtype, len(cells))


def check_decimal_marks(surveys: Sequence[Survey], separator: str) -> None:
    """A file has one decimal mark. Refuses one where 1,234 or 1.234 could mean a thousand or one."""
    having = {kind: s for s in reversed(surveys) for kind in s.examples}
    if "comma" in having and "dot" in having:
        line, cell = having["dot"].examples["dot"]
        raise having["comma"].error(
            "comma", f"but line {line} has {cell!r}. Use one decimal mark, and none for thousands"
        )
    for mark in ("comma", "dot") if separator == ";" else ("comma",):
        if mark in having and f"sure {mark}" not in having:
            problem = f"and no number tells whether the {mark} marks decimals or thousands"
            raise having[mark].error(mark, f"{problem}. Save it with commas between cells, and decimal points")
