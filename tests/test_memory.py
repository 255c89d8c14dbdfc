"""The memory limit of a container."""

import psutil
import pytest

from jaxhpo_envs.evaluation.memory import get_memory_limit


@pytest.mark.parametrize(
    ("cgroups", "files", "expected_limit"),
    [
        ("0::/", {"memory.max": 5000}, 5000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 7000, "c/memory.max": 1}, 7000),
        ("3:cpu:/x\n2:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": 6000}, 6000),
        ("2:memory:/a", {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/", {"memory.max": "max"}, None),
        (None, {}, None),
    ],
)
def test_usable_memory_is_the_lowest_cgroup_limit(tmp_path, cgroups, files, expected_limit):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | ({"proc/self/cgroup": cgroups} if cgroups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert get_memory_limit(tmp_path) == (expected_limit or psutil.virtual_memory().total)
