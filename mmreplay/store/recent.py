"""Which steps the latest edits touched, so that a batch that was drawn ahead can tell whether it is out of date."""

from collections import deque

import numpy as np

_MOST_EDITS = 128  # An edit that is no longer among the latest counts as having touched every step.
_MOST_IDS = 1 << 14  # So does an edit of more steps than this.


class RecentEdits:
    def __init__(self) -> None:
        self.serial = 0
        self._ids: deque[np.ndarray | None] = deque(maxlen=_MOST_EDITS)

    def note(self, ids: np.ndarray | None) -> None:
        """None stands for any step."""
        if ids is not None and len(ids) == 0:
            return
        if ids is not None and len(ids) > _MOST_IDS:
            ids = None
        self._ids.append(ids)
        self.serial += 1

    def touched(self, since: int, ids: np.ndarray) -> bool:
        """Whether an edit after the one with this serial may have touched these steps."""
        if since == self.serial:
            return False
        edits = list(self._ids.copy())  # Another thread may note one meanwhile.
        missed = self.serial - since
        if missed > len(edits):
            return True
        return any(edit is None or np.isin(ids, edit).any() for edit in edits[-missed:])
