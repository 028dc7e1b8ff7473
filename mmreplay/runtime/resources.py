"""How much memory and CPU this process may use. In a container or a SLURM job, that is less than the machine has.

Linux enforces such limits through control groups. A process is in one group of each hierarchy, and is bound by that
group and by all those above it. cgroup v2 has one hierarchy, v1 has one for each controller, and a machine may mix
them. Some SLURM sites use neither, and kill a job that is seen to be over its share, so the job's variables count too.

Each function takes the ``root`` under which it looks for /proc and /sys.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
_SLURM_MEMORY_UNIT = 2**20  # Its "megabytes".


class MemoryLimit(NamedTuple):
    size: int  # in bytes
    source: str  # what sets it, in words for a message


class _Group(NamedTuple):
    """The control group that this process is in, in one hierarchy."""

    version: int
    folders: list[Path]  # its own, and then those above it, as far up as is mounted


class _Mount(NamedTuple):
    """A line of /proc/self/mountinfo."""

    top: str  # the folder of the file system that is shown at ``point``
    point: str
    file_system: str
    options: list[str]


def memory_limit(root: Path = _ROOT) -> MemoryLimit:
    """The lowest of the limits on this process's memory."""
    machine = MemoryLimit(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine's memory")
    return min([machine, *_group_memory_limits(root), *_slurm_memory_limits()], key=lambda limit: limit.size)


def cpu_limit(root: Path = _ROOT) -> float | None:
    """How many CPUs' worth of time this process may take, as in 1.5. None if only its CPU affinity limits that."""
    return min([*_group_cpu_limits(root), *_slurm_cpu_limits()], default=None)


def _group_memory_limits(root: Path) -> Iterator[MemoryLimit]:
    """For no limit, v2 has "max", and v1 has a number that is far above any machine's memory."""
    for group in _groups(root, "memory"):
        if group.version == 2:
            files = [folder / "memory.max" for folder in group.folders]
            sizes = {file: _read(file) for file in files}
        else:
            # v1 works out the lowest limit above a group, also among the groups that a container cannot see.
            own = group.folders[0] / "memory.limit_in_bytes"
            statistics = group.folders[0] / "memory.stat"
            sizes = {own: _read(own), statistics: _entry(_read(statistics), "hierarchical_memory_limit")}
        for file, text in sizes.items():
            size = _positive(text)
            if size is not None:
                yield MemoryLimit(size, f"the memory limit of this container or job, from {file}")


def _group_cpu_limits(root: Path) -> Iterator[float]:
    """A group may run for a quota of microseconds in each period. For no limit, v2's quota is "max", and v1's is -1."""
    for group in _groups(root, "cpu"):
        for folder in group.folders:
            if group.version == 2:
                quota_text, _, period_text = _read(folder / "cpu.max").partition(" ")
            else:
                quota_text = _read(folder / "cpu.cfs_quota_us")
                period_text = _read(folder / "cpu.cfs_period_us")
            quota = _positive(quota_text)
            period = _positive(period_text)
            if quota is not None and period is not None:
                yield quota / period


def _groups(root: Path, controller: str) -> Iterator[_Group]:
    """This process's group in each mounted hierarchy that may have this controller."""
    mounts = list(_cgroup_mounts(root))
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, _, rest = line.partition(":")  # as in "4:cpu,cpuacct:/docker/1f", or for v2, "0::/user.slice"
        controllers, _, path = rest.partition(":")
        if not controllers:
            version = 2
            showing = [mount for mount in mounts if mount.file_system == "cgroup2"]
        elif controller in controllers.split(","):
            version = 1
            showing = [mount for mount in mounts if controller in mount.options]
        else:
            continue
        for mount in showing:
            folders = _folders(root, mount, PurePosixPath(path))
            if folders:
                yield _Group(version, folders)


def _folders(root: Path, mount: _Mount, group: PurePosixPath) -> list[Path]:
    """The folders of a group and of those above it. There are none if this mount shows another part of the hierarchy.

    In a cgroup namespace, both paths start from the namespace's own group, and one outside that begins with "/..".
    """
    if not group.is_relative_to(mount.top):
        return []
    inside = group.relative_to(mount.top)
    if ".." in inside.parts:
        return []
    point = root / mount.point.lstrip("/")
    return [point / path for path in (inside, *inside.parents)]


def _cgroup_mounts(root: Path) -> Iterator[_Mount]:
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        of_mount, _, of_file_system = line.partition(" - ")
        if of_file_system.startswith(("cgroup ", "cgroup2 ")):
            _id, _parent, _device, top, point, *_ = of_mount.split(" ")
            file_system, *_, options = of_file_system.split(" ")
            yield _Mount(_unescaped(top), _unescaped(point), file_system, options.split(","))


def _unescaped(path: str) -> str:
    """mountinfo writes a space or a backslash in a path as a backslash and three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _slurm_memory_limits() -> Iterator[MemoryLimit]:
    """A job asks for memory by the node, by the CPU or by the GPU. Asking for 0 gives it all that the node has."""
    cpus = _slurm_cpus_on_node()
    if cpus is None:
        return
    gpus = _variable("SLURM_GPUS_ON_NODE")
    asked = []
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", cpus), ("SLURM_MEM_PER_GPU", gpus)):
        if os.environ.get(name) == "0":
            return
        each = _variable(name)
        if each is not None and count is not None:
            asked.append(MemoryLimit(each * count * _SLURM_MEMORY_UNIT, f"this SLURM job's memory, from {name}"))
    if asked:
        yield max(asked)  # A job that another one submitted also inherits its variables, which must not stop a read.


def _slurm_cpu_limits() -> Iterator[int]:
    on_node = _slurm_cpus_on_node()
    if on_node is None:
        return
    yield on_node
    per_task = _variable("SLURM_CPUS_PER_TASK")
    if per_task is not None:
        yield per_task


def _slurm_cpus_on_node() -> int | None:
    """None outside a job's nodes, as in the shell that salloc opens on a login node, which has the other variables."""
    return _variable("SLURM_CPUS_ON_NODE")


def _variable(name: str) -> int | None:
    return _positive(os.environ.get(name, ""))


def _positive(text: str) -> int | None:
    """None for anything but a number above zero, which is how each source says that it sets no limit."""
    if text.isdecimal() and int(text) > 0:
        return int(text)
    return None


def _entry(text: str, key: str) -> str:
    """The value on the line "key value"."""
    for line in text.splitlines():
        name, _, value = line.partition(" ")
        if name == key:
            return value
    return ""


def _read(file: Path) -> str:
    """Empty if there is no such file, as on macOS or in a group without that controller, or if a sandbox hides it."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
