"""What the cells of a CSV column hold. It takes a look at all of them to tell, and a second to convert them."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmreplay.errors import FieldError
from mmreplay.formats.common import columns

_TRUE = ["true", "wahr", "vrai", "verdadero", "vero", "waar"]  # Spreadsheets write these in the user's language.
_FALSE = ["false", "falsch", "faux", "falso", "onwaar"]
_SIGN = "[-+−]?"
_POWER = "(?:e[-+−]?[0-9]+)?"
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
# Among cells that are joined by NULs, these find one that is not of the kind.
_OTHER = {kind: re.compile(rf"\0(?!(?:{_KINDS[kind]})\0|\Z)", re.IGNORECASE) for kind in ("whole", "point")}
_DOT = re.compile(r"[0-9]\.|\.[0-9]")
_LIKE_THOUSANDS = re.compile(rf"{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")
_WRAPPING = re.compile(r"np\.\w+\(([^()]*)\)|^(?:array|tensor)\((.*?)(?:,\s*\w+=.*)?\)$", re.DOTALL)
_NUMBERS = ("whole", "point", "comma")


class Example(NamedTuple):
    line: int
    cell: str


def _as_list(cell: str) -> np.ndarray:
    """As JSON, Python, NumPy or PyTorch print one."""
    try:
        return np.array(json.loads(cell))
    except ValueError:
        return np.array(json.loads(_as_json(cell)))


def _as_json(cell: str) -> str:
    text = _WRAPPING.sub(lambda match: match[1] or match[2], cell.lower())  # np.float32(...), array(...), tensor(...)
    text = text.replace("(", "[").replace(")", "]")
    text = re.sub(r"[^\s,\[\]]+", lambda match: _json_number(match[0]), text)
    text = re.sub(r",\s*\]", "]", text)  # a comma after the last item
    return re.sub(r"(?<=[\w\]])\s+(?=[-\w\[])", ",", text)  # NumPy parts items with spaces alone.


def _json_number(text: str) -> str:
    if text in ("true", "false"):
        return text
    is_whole = text.lstrip("+-").isdecimal()
    return json.dumps(int(text) if is_whole else float(text))


class Survey:
    """One column. ``see`` takes all its cells, and then ``settle`` says what they are."""

    def __init__(self, name: str, file: str) -> None:
        self.name = name
        self._file = file
        self.counts: Counter[str] = Counter()  # of the cells of each kind
        # The first cell of each kind. Also the first with each decimal mark, as "dot" and "comma", and the first
        # whose mark cannot be a separator of thousands, as "sure dot" and "sure comma".
        self.examples: dict[str, Example] = {}
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype = np.dtype(bool)

    def _note(self, kind: str, line: int, cell: str, count: int = 1) -> None:
        self.counts[kind] += count
        self._keep_example(kind, line, cell)

    def _keep_example(self, kind: str, line: int, cell: str) -> None:
        if kind not in self.examples:
            self.examples[kind] = Example(line, cell)

    def _note_mark(self, mark: str, line: int, cell: str) -> None:
        self._keep_example(mark, line, cell)
        if not _LIKE_THOUSANDS.fullmatch(cell):
            self._keep_example(f"sure {mark}", line, cell)

    def see(self, lines: list[int], cells: Sequence[str]) -> None:
        # Most columns are plain numbers throughout, which one search of all the cells together can tell.
        text = "\0".join(["", *cells, ""])
        if not _OTHER["whole"].search(text):
            self._note("whole", lines[0], cells[0], len(cells))
            return
        if "sure dot" in self.examples and not _OTHER["point"].search(text):
            self._note("point", lines[0], cells[0], len(cells))
            return
        for line, cell in zip(lines, map(str.strip, cells), strict=True):
            kind = _kind_of(cell)
            if kind == "list":
                kind = self._see_list(cell)
            elif kind == "comma":
                self._note_mark("comma", line, cell)
            elif kind == "point" and _DOT.search(cell):
                self._note_mark("dot", line, cell)
            self._note(kind, line, cell)

    def _see_list(self, cell: str) -> str:
        """The kind of a cell that looks like a list."""
        try:
            values = _as_list(cell)
        except (ValueError, RecursionError):
            if "..." in cell:
                return "cut list"
            return "bad list" if re.fullmatch(r"[-+\d\s.,;e\[\]()]*", cell) else "text"
        if values.dtype.kind not in "bif" or (cell[0] == "(" and "," not in cell):  # An accountant's (1.5) is -1.5.
            return "text"
        if self.counts["list"] and values.shape != self.shape:
            return "other list"
        self.shape = values.shape
        self.dtype = np.result_type(self.dtype, values.dtype)
        return "list"

    def error(self, kind: str, problem: str) -> FieldError:
        line, cell = self.examples[kind]
        return FieldError(f"{self._file}, line {line}: {self.name} is {cell!r:.60}, {problem}")

    def is_text(self, is_needed: bool) -> bool:
        """A standard field is text only if no cell is anything else. Another is, if at least half are text."""
        texts = self.counts["text"]
        others = self.counts.total() - texts - self.counts["empty"]
        most_others = 0 if is_needed else texts
        return texts > 0 and others <= most_others

    def settle(self, is_needed: bool) -> None:
        """Raises FieldError for a cell that is not like the others."""
        counts = self.counts
        if self.is_text(is_needed):
            self.shape = ()
            self.dtype = columns.TEXT
            return
        problems = {
            "cut list": "which was shortened when it was printed. Save the table again, with lists and not arrays",
            "bad list": "which is not a list of numbers with decimal points",
            "other list": f"but the lists above it have the shape {self.shape}",
            "text": "but the column has numbers. Correct it, or remove the row if it is not a step",
            "grouped": "which has a separator of thousands. Save the numbers without it",
        }
        if counts["list"]:
            problems |= dict.fromkeys((*_NUMBERS, "flag"), "but the column has lists")
        if is_needed or counts["list"] or counts["flag"]:
            problems["empty"] = "but every step needs a value. Fill it in, or remove the row"
        for kind, problem in problems.items():
            if counts[kind]:
                raise self.error(kind, problem)
        if counts["list"]:
            return
        if counts["point"] or counts["comma"] or counts["empty"]:
            self.dtype = np.dtype(np.float64)
        elif counts["whole"]:
            self.dtype = np.dtype(np.int64)
        else:
            self.dtype = np.dtype(bool)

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
        cells = "\0".join(cells).replace(",", ".").replace("−", "-").split("\0")  # quicker than cell by cell
        parse = float if self.dtype.kind == "f" else int
        return np.fromiter(map(parse, cells), self.dtype, len(cells))


def _kind_of(cell: str) -> str:
    match = _CELL.fullmatch(cell)
    if match is None:
        return "text"
    return match.lastgroup or "empty"


def check_decimal_marks(surveys: Sequence[Survey], separator: str) -> None:
    """A file has one decimal mark. Refuses one where 1,234 or 1.234 could mean a thousand or one."""
    having: dict[str, Survey] = {}  # the first column with an example of each kind
    for survey in surveys:
        for kind in survey.examples:
            having.setdefault(kind, survey)
    if "comma" in having and "dot" in having:
        line, cell = having["dot"].examples["dot"]
        raise having["comma"].error(
            "comma", f"but line {line} has {cell!r}. Use one decimal mark, and none for thousands"
        )
    doubtful = ("comma", "dot") if separator == ";" else ("comma",)
    for mark in doubtful:
        if mark in having and f"sure {mark}" not in having:
            problem = f"and no number tells whether the {mark} marks decimals or thousands"
            raise having[mark].error(mark, f"{problem}. Save it with commas between cells, and decimal points")
