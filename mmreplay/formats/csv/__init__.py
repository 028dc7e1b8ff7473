"""``csv``: a table of text with a row for each step. Vectors are numbered columns, or lists in a cell."""

from mmreplay.formats.csv.exports import record_of, write
from mmreplay.formats.csv.reading import read

__all__ = ["read", "record_of", "write"]
