import resource

import pytest

from hwrt.hardware import cgroups, host

MB = 1 << 20
UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Make up the /proc and /sys of a machine with 64 cores."""
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(host, "fields", lambda path: {"MemAvailable": 1 << 30, "VmSize": 1024})

    def make(groups, mounts, files):
        lines = [
            f"3{at} 20 0:26 {root} {point} rw shared:9 - {kind}"
            for at, (root, point, kind) in enumerate(mounts)
        ]
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(lines)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


def v2(folder, cores, megabytes):
    return {
        f"{folder}/cpu.max": f"{int(cores * 100000) if cores else 'max'} 100000",
        f"{folder}/memory.max": megabytes * MB or "max",
        f"{folder}/memory.high": "max",
        f"{folder}/memory.current": 100 * MB,
    }


def v1(folder, cores, megabytes):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": int(cores * 50000) or -1,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 50000,
        f"memory/{folder}/memory.limit_in_bytes": megabytes * MB or UNLIMITED,
        f"memory/{folder}/memory.usage_in_bytes": 100 * MB,
    }


def make_version(machine, version, group, root, limits):
    write = v1 if version == 1 else v2
    files = {name: text for folder, pair in limits.items() for name, text in write(folder, *pair).items()}
    if version == 2:
        machine(f"0::{group}", [(root, "/sys/fs/cgroup", "cgroup2 cgroup2 rw,nsdelegate")], files)
        return
    mounts = [
        (root, f"/sys/fs/cgroup/{name}", f"cgroup cgroup rw,{name}")
        for name in ("cpuset", "cpu,cpuacct", "memory")
    ]
    mounts.append(("/", "/sys/fs/cgroup/unified", "cgroup2 cgroup2 rw"))
    machine(f"5:cpuset:/other\n4:memory:{group}\n2:cpu,cpuacct:{group}\n0::/other", mounts, files)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "root", "limits"),
    [
        pytest.param("/", "/", {".": (2.5, 900)}, id="in a namespace"),
        pytest.param("/init", "/", {".": (3, 900), "init": (0, 0)}, id="nested in a namespace"),
        pytest.param("/a/b:c", "/", {"a": (0, 0), "a/b:c": (3, 900), "other": (1, 500)}, id="on the host"),
        pytest.param("/a/b/c", "/", {"a": (3, 950), "a/b": (8, 900), "a/b/c": (4, 990)}, id="on ancestors"),
        pytest.param("/docker/x", "/docker/x", {".": (3, 900), "docker/x": (1, 500)}, id="bind mount"),
        pytest.param("/my pod/x", "/my\\040pod", {".": (8, 990), "x": (3, 900)}, id="escaped mount"),
        pytest.param("/", "/docker/x", {".": (3, 900)}, id="mounted outside the namespace"),
    ],
)
def test_the_tightest_limits_of_the_own_cgroup_and_its_ancestors_hold(machine, version, group, root, limits):
    make_version(machine, version, group, root, limits)
    assert (host.host_cores(), host.host_memory(), host.host_available()) == (3, 900 * MB, 800 * MB)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "limits"), [("/a", {"a": (0, 0), "ab": (1, 500)}), ("/../a", {".": (1, 500)})]
)
def test_the_limits_of_other_cgroups_do_not_hold(machine, version, group, limits):
    make_version(machine, version, group, "/", limits)
    assert (host.host_cores(), host.host_available()) == (64, 1 << 40)


def test_a_system_without_cgroups_has_no_limits(machine):
    assert (host.host_cores(), host.host_available()) == (64, 1 << 40)


def test_what_a_sibling_uses_counts_against_the_limit_of_the_parent(machine):
    files = v2("pod", 0, 1000) | v2("pod/app", 0, 900) | {"pod/memory.current": 700 * MB}
    machine("0::/pod/app", [("/", "/sys/fs/cgroup", "cgroup2 none rw")], files)
    assert (host.host_memory(), host.host_available()) == (900 * MB, 300 * MB)


@pytest.mark.parametrize(
    ("version", "name", "text"),
    [(1, "memory/memory.stat", f"hierarchical_memory_limit {500 * MB}"), (2, "memory.high", 500 * MB)],
)
def test_a_hidden_ancestor_and_a_throttling_limit_count_too(machine, tmp_path, version, name, text):
    make_version(machine, version, "/", "/", {".": (0, 0)})
    (tmp_path / "sys/fs/cgroup" / name).write_text(f"{text}\n")
    assert host.host_available() == 400 * MB


@pytest.mark.parametrize("version", [1, 2])
def test_clean_page_cache_is_available_but_dirty_shared_and_promised_memory_is_not(
    machine, tmp_path, version
):
    make_version(machine, version, "/", "/", {".": (0, 100)})
    stat = {"active_file": 40, "inactive_file": 30, "shmem": 20}
    if version == 1:
        stat = {f"total_{name}": size for name, size in (stat | {"dirty": 4, "writeback": 1}).items()}
    else:
        stat |= {"file": 90, "file_dirty": 4, "file_writeback": 1}
    path = tmp_path / "sys/fs/cgroup" / ("memory" if version == 1 else "") / "memory.stat"
    path.write_text("".join(f"{name} {size * MB}\n" for name, size in stat.items()))
    assert (host.host_available(), host.host_available(promised=50 * MB)) == (65 * MB, 20 * MB)


def test_a_limit_on_the_address_space_counts(machine, monkeypatch):
    limits = {resource.RLIMIT_AS: 500 * MB, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], resource.RLIM_INFINITY))
    assert host.host_available() == 499 * MB
