"""Which opening of a store added which steps. After a restore or a crash, an id can come to name another step."""

from __future__ import annotations

from typing import NamedTuple

_MOST_OPENINGS = 64


class Lineage(NamedTuple):
    """``openings`` has the first id and the token of the latest openings that added steps, oldest first."""

    openings: tuple[tuple[int, str], ...] = ()

    def continued(self, first_id: int, token: str) -> Lineage:
        openings = (*self.openings, (first_id, token))
        return Lineage(openings[-_MOST_OPENINGS:])

    def _token(self, step: int) -> str | None:
        """That of the opening that added this step, or None if it was before the oldest one that is kept."""
        for first_id, token in reversed(self.openings):
            if first_id <= step:
                return token
        return None

    def keeps(self, earlier: Lineage, step: int) -> bool:
        """Whether the ids up to ``step`` name the steps that they did, as far as this reaches back."""
        token = self._token(step)
        return token is None or token == earlier._token(step)
