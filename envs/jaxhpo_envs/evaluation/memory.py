"""How much memory this process may use."""

import contextlib
from pathlib import Path, PurePosixPath

import psutil


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the physical memory in bytes, or this process's lowest cgroup limit under `root`."""
    limits, cgroup_file = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(name.lstrip("/"))
        # A container sees its cgroup at the root, and "max" means no limit.
        for ancestor in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / ancestor / file_name).read_text())
                )
    return min(limits)
