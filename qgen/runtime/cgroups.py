"""The CPU quota that Linux's control groups put on this process, as in a container."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """In whole CPUs, rounded up. Each group from the process's own to the root may have one, and the least binds."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        for folder, files in _groups(process):
            with contextlib.suppress(OSError, ValueError):  # The group has no such file, or its quota is "max".
                quota, period = (int(word) for name in files for word in (folder / name).read_bytes().split())
                if quota > 0 and period > 0:
                    quotas.append(-(-quota // period))
    return min(quotas, default=None)


def _groups(process: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folder of each group that the process is in or below, and the files that would hold its quota and period."""
    own = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, system = line.partition(" - ")
        if (kind := system.partition(" ")[0]) in own:
            # A container may see only its own part of the tree.
            root, folder = mount.split()[3:5]
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((folder / level, _QUOTA_FILES[kind]) for level in (below, *below.parents))
