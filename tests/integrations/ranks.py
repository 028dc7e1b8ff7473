"""Running a function as the ranks of a distributed job, in forked processes that meet through a file."""

import contextlib
import datetime
import os
import signal
import sys

import torch

from tests.durability.processes import Child

RANKS = 2
_HUNG = 400  # seconds


def _run(work, *arguments):
    os.setpgid(0, 0)  # Its loader's workers join this group, and end with it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_HUNG)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return work(*arguments)


@contextlib.contextmanager
def started(work, *arguments):
    """A process for what trainers do to theirs: they set variables, signal handlers and singletons."""
    with Child(lambda: _run(work, *arguments)) as child:
        try:
            yield child
        finally:
            if child.running():
                with contextlib.suppress(ProcessLookupError):  # It has not made its group yet.
                    os.killpg(child.pid, signal.SIGKILL)


def alone(work):
    with started(work) as child:
        return child.result()


def on_each_rank(work):
    """What ``work(rank)`` returns on each, or None for one that called ``die``."""
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(started(work, rank)) for rank in range(RANKS)]
        results = []
        for child in children:
            child.running(wait=True)
            results.append(None if child.code == -signal.SIGKILL else child.result())
        return results


def die():
    """A SIGKILL for this rank and its workers."""
    assert os.getpgid(0) == os.getpid()
    os.killpg(os.getpid(), signal.SIGKILL)


def meeting_at(file):
    """Arguments for ``init_process_group``. Its own default would listen on every interface."""
    return {"init_method": f"file://{file}", "timeout": datetime.timedelta(seconds=_HUNG / 2)}


def join_group(file, rank):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=RANKS, **meeting_at(file))
