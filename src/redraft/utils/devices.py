"""What the hardware can do."""

import ctypes
import platform
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from redraft import __version__
from redraft.errors import EngineLost, RedraftError, one_line, require

# Where a container finds its limit, under cgroups v2 and v1.
MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def pick_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise RedraftError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps") from None
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    require((device.index or 0) < counts.get(device.type, 0), f"this machine has no device {name}; use cpu")
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions bfloat16 is emulated, several times slower than float32.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_cpu_kernels(device: torch.device) -> bool:
    if device.type != "cpu":
        return False
    from redraft.kernels.cpu.simd import SUPPORTED  # Numba is slow to import

    return SUPPORTED


def check_device(device: torch.device) -> None:
    """After some errors, such as an illegal address, a GPU refuses all further work."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise EngineLost(f"{device} has failed ({one_line(error)}); start again") from None


def usable_memory(device: torch.device) -> int:
    """In bytes: what a GPU has free, or all that the host allows, where other programs can be paged out."""
    limits = [path.read_text().strip() for path in MEMORY_LIMITS if path.exists()]
    host = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])
    if device.type == "mps":
        return min(host, torch.mps.recommended_max_memory())
    if device.type != "cuda":
        return host
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # It shares the host's memory, and its driver counts the file cache as taken.
        return min(host, psutil.virtual_memory().available) + cached
    return torch.cuda.mem_get_info(device)[0] + cached


def least_over_ranks(value: int, device: torch.device) -> int:
    values = torch.tensor(value, device=device)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began. On a CPU it includes Python and torch themselves."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and loading would leave a quarter of a model's worth."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} {device.type}, {instructions}, {torch.get_num_threads()} threads"
    return {
        "hardware": hardware,
        "versions": f"redraft {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
    }
