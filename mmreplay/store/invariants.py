"""What must hold between a store's steps, and between those and their fields. Checksums cannot see these."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.kernel.interface import ENV, EPISODE, NEXT, PREV, T
from mmreplay.store.contents import Contents


def broken_invariants(contents: Contents, ids: np.ndarray) -> Iterator[DamageError]:
    """Among these steps."""
    steps = contents.steps
    episode, t, env, back = (steps.column(name, ids) for name in (EPISODE, T, ENV, PREV))
    before = ids - back
    linked = (back > 0) & (before >= steps.start)
    continues = (steps.column(EPISODE, before) == episode) & (steps.column(T, before) == t - 1)
    faults = [
        (EPISODE, "does not fit its episode's id", ((t == 0) != (episode == ids)) | (episode > ids - t)),
        (T, "does not continue the step before it", linked & (t > 0) & ~continues),
        (ENV, "follows a step of another environment", linked & (steps.column(ENV, before) != env)),
        (PREV, "follows a step that another follows too", linked & (steps.column(NEXT, before) != back)),
        (PREV, "lacks the link to its episode's step before", ~linked & (t > 0) & (episode >= steps.start)),
    ]
    for column, problem, found in faults:
        if found.any():
            yield DamageError(contents.context.group.locate(column), f"step {ids[found][0]} {problem}")
    for field in contents.fields.values():
        try:
            field.verify(ids)
        except DamageError as error:
            yield error
