"""The threads and the memory that one worker may use. Neither changes an answer."""

import os

from fedbeam.protos.dataset_options_pb2 import Options


def cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads(options: Options) -> int:
    """Blocks that run at once: the pool's size, within the CPU budget. 0 means every core."""
    pool = options.threading_options.private_threadpool_size
    budget = options.optimization_options.autotune_cpu_budget
    return min(filter(None, (pool, budget)), default=cores())


def cache_bytes(options: Options) -> int:
    """Memory for decoded examples: the RAM budget, or else a quarter of the machine's."""
    return options.optimization_options.autotune_ram_budget or _memory() // 4


def _memory() -> int:
    """Physical memory in bytes, or the container's limit where that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(physical, int(file.read()))
    except (OSError, ValueError):  # No container, or the limit is "max".
        return physical
