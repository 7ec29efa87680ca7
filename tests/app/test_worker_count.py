import os

import pytest

from llmproxy.app.workers.count import usable_cpus
from llmproxy.cli import main

V2 = "30 24 0:26 / {root} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"
V1 = "33 25 0:29 /docker/abc {root} rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
V1_QUOTA = {"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}
CASES = {
    "a container's quota": ("0::/", V2, {"cpu.max": "400000 100000\n"}, 4),
    "no quota": ("0::/", V2, {"cpu.max": "max 100000\n"}, 8),
    "a fraction is rounded down": ("0::/", V2, {"cpu.max": "250000 100000\n"}, 2),
    "less than one CPU": ("0::/", V2, {"cpu.max": "20000 100000\n"}, 1),
    "more than the affinity allows": ("0::/", V2, {"cpu.max": "6400000 100000\n"}, 8),
    "a parent's lower quota": (
        "0::/a/b",
        V2,
        {"a/b/cpu.max": "600000 100000", "a/cpu.max": "100000 50000"},
        2,
    ),
    "version 1 in a container": ("5:cpuset:/x\n4:cpu,cpuacct:/docker/abc", V1, V1_QUOTA, 3),
    "version 1 without a quota": ("4:cpu,cpuacct:/docker/abc", V1, V1_QUOTA | {"cpu.cfs_quota_us": "-1"}, 8),
    "no cgroup mounted": ("0::/", "22 1 8:1 / / rw - ext4 /dev/sda1 rw", {}, 8),
}


@pytest.mark.parametrize(("cgroup", "mount", "files", "expected"), CASES.values(), ids=CASES)
def test_auto_takes_the_lower_of_affinity_and_quota(tmp_path, monkeypatch, cgroup, mount, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    root = tmp_path / "c group"
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(mount.format(root=str(root).replace(" ", "\\040")) + "\n")
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many", "65", "", "²"])
def test_a_bad_number_of_workers_is_refused_with_the_cure(text, capsys):
    assert main(["serve", "--backend", "http://127.0.0.1:1", f"--workers={text}"]) == 2
    assert "write a number from 1 to 64, or auto" in capsys.readouterr().err
