"""What the suites report."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.timing import OURS, Times


class Race(NamedTuple):
    """mmreplay against its peers. ``target`` bounds its time over that of the fastest."""

    title: str
    times: Times
    target: float | None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.times if not name.startswith((OURS, "floor"))]

    @property
    def fastest(self) -> str:
        return min(self.peers, key=lambda name: self.times[name]["wall"])

    def ratio(self, name: str = OURS) -> float:
        return self.times[name]["wall"] / self.times[self.fastest]["wall"]


class Figure(NamedTuple):
    """One measurement of mmreplay, with its upper bound if it has one."""

    title: str
    value: float
    unit: str
    target: float | None = None
