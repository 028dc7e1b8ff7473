"""Which steps the latest edits touched, so that a batch that was drawn ahead can tell whether it is out of date."""

from collections import deque

import numpy as np

_MOST_EDITS, _MOST_IDS = 128, 1 << 14


class RecentEdits:
    def __init__(self) -> None:
        self.serial = 0
        self._ids: deque[np.ndarray | None] = deque(maxlen=_MOST_EDITS)

    def note(self, ids: np.ndarray | None) -> None:
        """None stands for any step."""
        if ids is None or len(ids):
            self._ids.append(ids if ids is not None and len(ids) <= _MOST_IDS else None)
            self.serial += 1

    def touched(self, since: int, ids: np.ndarray) -> bool:
        """Whether an edit after the one with this serial may have touched these steps."""
        if since == self.serial:
            return False
        edits = list(self._ids.copy())[since - self.serial :]
        return len(edits) < self.serial - since or any(edit is None or np.isin(ids, edit).any() for edit in edits)
