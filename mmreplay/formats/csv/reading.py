"""Reading a CSV file, as people and spreadsheets save one."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import columns, flat, naming, record, tables
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import ImportStream, Job
from mmreplay.formats.csv import cells, exports, layout
from mmreplay.values.schema import STANDARD
from mmreplay.values.wording import counted, listed


def _surveyed(found: layout.Layout, report: Callable[[int], None]) -> tuple[dict[int, cells.Survey], int]:
    """By its place, each column that has a name or a value; and the number of rows."""
    surveys, rows = [cells.Survey(name.lower(), found.path.name) for name in found.names], 0
    for lines, block in found.blocks(report):
        rows += len(lines)
        for survey, column in zip(surveys, block, strict=True):
            survey.see(lines, column)
    kept = {place: s for place, s in enumerate(surveys) if s.name or s.counts["empty"] < rows}
    for name, count in Counter(survey.name for survey in kept.values()).items():
        if count > 1:
            raise ArgumentError(f"{found.path.name}, line {found.header_line}: {count} columns are named {name!r}")
    return kept, rows


def _columns(found: layout.Layout, job: Job) -> dict[str, Column]:
    first_pass, second_pass = layout.passes(found.path, 2, job)
    (surveys, rows), table = _surveyed(found, first_pass), dict[str, Column]()
    if not rows:
        return table
    stems = {
        name: stem
        for stem, group in tables.vectors(s.name for s in surveys.values()).items()
        for name in group.values()
    }
    for place, survey in list(surveys.items()):
        stem = stems.get(survey.name, survey.name)
        target = job.rename.get(survey.name, job.rename.get(stem, stem.replace(".", "/")))
        is_needed = target is not None and naming.role_of(target) in (*STANDARD, *naming.HINTS)
        if survey.counts["empty"] == rows and not is_needed:
            job.leave_out([surveys.pop(place).name], "every cell is empty")
            continue
        if target is None or not survey.name:
            table[surveys.pop(place).name] = columns.zeros(rows, (), float)  # It is never read.
            continue
        try:
            survey.settle(is_needed)
        except FieldError as error:
            raise error if is_needed else FieldError(f"{error}. Or leave the column out with --map {stem}=") from None
        if survey.counts["empty"] and survey.dtype != object:
            job.notes.append(f"{survey.name} has {counted(survey.counts['empty'], 'empty cell')}, taken as NaN")
    cells.check_decimal_marks([survey for survey in surveys.values() if survey.dtype != object], found.separator)
    spool, places = tables.Spool(job.cleanup), {place: list[int]() for place in surveys}
    for _, block in found.blocks(second_pass):
        for place, survey in surveys.items():
            places[place].append(spool.put(survey.convert(block[place])))
    return {s.name: spool.column((rows, *s.shape), s.dtype, places[place]) for place, s in surveys.items()} | table


def read(path: Path, job: Job) -> ImportStream:
    if (about := exports.record_of(path)) is not None:
        return flat.read(exports.columns_of(path, about, job), job, about, {})
    if record.companion(path).exists():
        job.notes.append(f"{path.name} has changed since it was exported, so its dtypes, labels and meta are left out")
    job.rename = {old.lower(): new for old, new in job.rename.items()}
    found = layout.find(path, job.rename)
    if title := layout.title_of(found):
        job.notes.append(f"Left out what stands above the header: {listed((line[:60] for line in title), 3)}")
    if not (table := _columns(found, job)):
        return ImportStream(0, iter(()))
    return flat.read(tables.gathered(table, job), job, None, {})
