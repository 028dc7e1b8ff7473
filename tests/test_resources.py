"""The limits of a container or a SLURM job, read from mock /proc and /sys trees and mock variables."""

import os
import subprocess
import sys

import pytest

from mmreplay.runtime import parallel, resources

MIB = 2**20
V1_UNLIMITED = 9223372036854771712
MACHINE = (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine's memory")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SLURM_") or name == "MMREPLAY_THREADS":
            monkeypatch.delenv(name)


def v2_mount(top="/", point="/sys/fs/cgroup"):
    return f"35 24 0:30 {top} {point} rw,nosuid,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate"


def v1_mount(controllers, top="/"):
    return f"41 36 0:37 {top} /sys/fs/cgroup/{controllers} rw,relatime - cgroup cgroup rw,{controllers}"


def build(root, groups, mounts, files):
    """``files`` are named from /sys/fs/cgroup."""
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text("".join(f"{line}\n" for line in groups))
    others = b"24 1 8:1 / / rw - ext4 /dev/sda1 rw\n25 24 0:5 / /mnt/caf\xe9\\040-\\040x rw - tmpfs  rw\n"
    (root / "proc/self/mountinfo").write_bytes(others + "".join(f"{line}\n" for line in mounts).encode())
    for name, content in files.items():
        file = root / "sys/fs/cgroup" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")


def assert_limits(root, mebibytes, file, cpus):
    limit = resources.memory_limit(root)
    assert limit.size == mebibytes * MIB
    assert limit.source.endswith(str(root / "sys/fs/cgroup" / file))
    assert resources.cpu_limit(root) == cpus


def assert_unlimited(root):
    assert resources.memory_limit(root) == MACHINE
    assert resources.cpu_limit(root) is None


def test_a_system_without_control_groups_has_the_whole_machine(tmp_path):
    assert_unlimited(tmp_path)


def test_a_v2_container_in_its_own_namespace(tmp_path):
    build(tmp_path, ["0::/"], [v2_mount()], {"memory.max": 300 * MIB, "cpu.max": "150000 100000"})
    assert_limits(tmp_path, 300, "memory.max", 1.5)


def test_the_lowest_of_a_v2_group_and_those_above_it_applies(tmp_path):
    files = {
        "jobs/memory.max": 900 * MIB,
        "jobs/cpu.max": "25000 50000",
        "jobs/job:7/memory.max": 200 * MIB,
        "jobs/job:7/cpu.max": "max 100000",
        "jobs/job:7/task/memory.max": "max",
        "jobs/job:7/task/cpu.max": "300000 100000",
        "jobs/job:7/task/below/memory.max": MIB,
        "jobs/job:8/memory.max": MIB,
        "jobs/job:8/cpu.max": "1000 100000",
    }
    build(tmp_path, ["0::/jobs/job:7/task"], [v2_mount()], files)
    assert_limits(tmp_path, 200, "jobs/job:7/memory.max", 0.5)


@pytest.mark.parametrize("memory", ["max", 2 * MACHINE[0], "", "lots"])
def test_a_v2_group_with_no_limit_below_the_machines(tmp_path, memory):
    build(tmp_path, ["0::/"], [v2_mount()], {"memory.max": memory, "cpu.max": "max 100000"})
    assert_unlimited(tmp_path)


@pytest.mark.parametrize(("group", "top"), [("/../other", "/"), ("/", "/.."), ("/docker/abcd", "/docker/ab")])
def test_a_mount_that_shows_other_groups_says_nothing(tmp_path, group, top):
    files = {}
    for folder in (".", "../other", "cd"):
        files |= {f"{folder}/memory.max": 100 * MIB, f"{folder}/cpu.max": "100000 100000"}
    build(tmp_path, [f"0::{group}"], [v2_mount(top)], files)
    assert_unlimited(tmp_path)


def test_paths_that_mountinfo_escapes(tmp_path):
    mount = v2_mount(r"/a\134x2db.slice", r"/sys/fs/cgroup/all\040groups")
    files = {"all groups/job/memory.max": 100 * MIB, "all groups/cpu.max": "200000 100000"}
    build(tmp_path, [r"0::/a\x2db.slice/job"], [mount], files)
    assert_limits(tmp_path, 100, "all groups/job/memory.max", 2)


def test_a_v1_container_that_has_only_its_own_group_mounted(tmp_path):
    groups = ["5:cpuset:/other", "4:memory:/docker/1f", "3:cpu,cpuacct:/docker/1f", "1:name=systemd:/docker/1f"]
    mounts = [v1_mount(controllers, "/docker/1f") for controllers in ("cpuset", "memory", "cpu,cpuacct")]
    files = {
        "memory/memory.limit_in_bytes": 256 * MIB,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {256 * MIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 250000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    build(tmp_path, groups, mounts, files)
    assert_limits(tmp_path, 256, "memory/memory.limit_in_bytes", 2.5)


@pytest.mark.parametrize("limited", [True, False])
def test_v1_groups_beside_an_empty_v2_hierarchy_take_the_limits_above_them(tmp_path, limited):
    above = 400 * MIB if limited else V1_UNLIMITED
    files = {
        "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/job/step/memory.stat": f"rss 4096\nhierarchical_memory_limit {above}\nhierarchical_memsw_limit 4096",
        "cpu/pod/cpu.cfs_quota_us": 50000 if limited else -1,
        "cpu/pod/cpu.cfs_period_us": 100000,
        "cpu/pod/main/cpu.cfs_quota_us": -1,
        "cpu/pod/main/cpu.cfs_period_us": 100000,
    }
    mounts = [v1_mount("memory"), v1_mount("cpu"), v2_mount(point="/sys/fs/cgroup/unified")]
    build(tmp_path, ["4:memory:/job/step", "1:cpu:/pod/main", "0::/"], mounts, files)
    if limited:
        assert_limits(tmp_path, 400, "memory/job/step/memory.stat", 0.5)
    else:
        assert_unlimited(tmp_path)


def enter_job(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize(
    ("variables", "mebibytes", "name"),
    [
        ({"MEM_PER_NODE": 500}, 500, "MEM_PER_NODE"),
        ({"MEM_PER_CPU": 100}, 300, "MEM_PER_CPU"),
        ({"MEM_PER_GPU": 200, "GPUS_ON_NODE": 2}, 400, "MEM_PER_GPU"),
        ({"MEM_PER_NODE": 50, "MEM_PER_CPU": 100}, 300, "MEM_PER_CPU"),
    ],
)
def test_a_slurm_jobs_memory(tmp_path, monkeypatch, variables, mebibytes, name):
    enter_job(monkeypatch, CPUS_ON_NODE=3, **variables)
    assert resources.memory_limit(tmp_path) == (mebibytes * MIB, f"this SLURM job's memory, from SLURM_{name}")


@pytest.mark.parametrize(
    "variables",
    [{}, {"MEM_PER_NODE": 0}, {"MEM_PER_NODE": 0, "MEM_PER_CPU": 10}, {"MEM_PER_NODE": "?"}, {"MEM_PER_GPU": 10}],
)
def test_a_slurm_job_that_names_no_amount_has_the_nodes_memory(tmp_path, monkeypatch, variables):
    enter_job(monkeypatch, CPUS_ON_NODE=3, **variables)
    assert resources.memory_limit(tmp_path) == MACHINE


def test_a_slurm_task_has_its_share_of_the_jobs_cpus(tmp_path, monkeypatch):
    enter_job(monkeypatch, CPUS_ON_NODE=6)
    assert resources.cpu_limit(tmp_path) == 6
    enter_job(monkeypatch, CPUS_PER_TASK=2)
    assert resources.cpu_limit(tmp_path) == 2


def test_an_allocation_does_not_limit_the_login_node(tmp_path, monkeypatch):
    enter_job(monkeypatch, JOB_ID=7, MEM_PER_NODE=100, CPUS_PER_TASK=1)
    assert_unlimited(tmp_path)


def test_a_container_in_a_job_has_the_lower_of_each_limit(tmp_path, monkeypatch):
    enter_job(monkeypatch, CPUS_ON_NODE=2, MEM_PER_NODE=500)
    build(tmp_path, ["0::/"], [v2_mount()], {"memory.max": 300 * MIB, "cpu.max": "800000 100000"})
    assert_limits(tmp_path, 300, "memory.max", 2)


def run(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True).stdout


def test_a_read_over_a_jobs_memory_is_refused_by_that_limit(path, monkeypatch):
    enter_job(monkeypatch, CPUS_ON_NODE=1, MEM_PER_NODE=64)
    code = """
import sys, numpy as np, mmreplay
with mmreplay.ReplayBuffer(sys.argv[1], 10) as buffer:
    buffer.add(np.zeros(2**20, np.uint8))
    print(len(buffer.sample(40).ids))
    try:
        buffer.sample(80)
    except mmreplay.MMReplayError as error:
        print(error)
"""
    fitted, refusal = run(code, path).splitlines()
    assert fitted == "40"
    assert "over the limit of 67,108,864 in all, this SLURM job's memory, from SLURM_MEM_PER_NODE" in refusal


def test_a_jobs_cpus_bound_the_threads_unless_more_are_asked_for(monkeypatch):
    code = "from mmreplay.runtime import parallel; print(parallel.threads)"
    enter_job(monkeypatch, CPUS_ON_NODE=1)
    assert run(code) == "1\n"
    monkeypatch.setenv("MMREPLAY_THREADS", "3")
    assert run(code) == "3\n"


@pytest.mark.parametrize(("cpus", "threads"), [(None, 4), (0.1, 1), (1.5, 2), (3, 3), (64, 4)])
def test_a_fractional_quota_rounds_up_to_whole_threads(monkeypatch, cpus, threads):
    monkeypatch.setattr(resources, "cpu_limit", lambda: cpus)
    assert parallel._threads() == threads
