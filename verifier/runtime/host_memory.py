"""How much more host memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil


def available_bytes() -> int:
    """The machine's, or less where a control group, such as Slurm's or a container's, has a limit."""
    rooms = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path("/sys/fs/cgroup", controller, name.lstrip("/"))
            limit, used = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError, KeyError):  # It has no limit.
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    rooms.append(int((folder / limit).read_text()) - int(counts[used]))
    return min(rooms)
