"""Running parts of a test in forked processes, where a signal or a memory cap cannot reach the test runner."""

import faulthandler
import os
import pickle
import resource
import signal
import sys
import tempfile
import traceback
import warnings


class Child:
    """Runs ``work()`` in a fork. As a context manager, it makes sure that the process is gone."""

    def __init__(self, work):
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        self.code = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of forks beside threads.
            self.pid = os.fork()
        if self.pid == 0:
            try:
                faulthandler.disable()
                try:
                    outcome = True, work()
                except BaseException:
                    outcome = False, traceback.format_exc()
                pickle.dump(outcome, self._outcome)
                self._outcome.flush()
                sys.stdout.flush()
            finally:
                os._exit(0)

    def running(self, wait=False):
        if self.code is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            self.code = os.waitstatus_to_exitcode(status) if pid else None
        return self.code is None

    def result(self):
        self.running(wait=True)
        assert self.code == 0, f"the process ended with {signal.strsignal(-self.code) if self.code < 0 else self.code}"
        self._outcome.seek(0)
        succeeded, value = pickle.load(self._outcome)
        assert succeeded, value
        return value

    def kill(self):
        if self.running():
            os.kill(self.pid, signal.SIGKILL)
            self.running(wait=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._outcome.close()


def in_child(work):
    with Child(work) as child:
        return child.result()


def cap_memory(megabytes, limit=resource.RLIMIT_AS):
    """Allow this process only so much more address space, or data. Linux alone enforces that."""
    if sys.platform == "linux":
        with open("/proc/self/statm") as status:
            pages = int(status.read().split()[0 if limit == resource.RLIMIT_AS else 5])
        size = pages * resource.getpagesize() + megabytes * 2**20
        resource.setrlimit(limit, (size, size))


def share_out(check, items, folder):
    """``check(a folder of the process's own, item)`` for every item, over a few processes. Returns the results."""
    items, count = list(items), min(4, os.cpu_count() or 1)

    def work(number):
        own = folder / f"process-{number}"
        own.mkdir(exist_ok=True)
        return [check(own, item) for item in items[number::count]]

    children = [Child(lambda number=number: work(number)) for number in range(count)]
    try:
        return [result for child in children for result in child.result()]
    finally:
        for child in children:
            child.__exit__()
