"""The CPU's instruction sets, without importing torch."""

from functools import cache
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")


def has_avx512_bfloat16() -> bool:
    return "avx512_bf16" in _read_cpu_flags(CPU_INFO)


@cache
def _read_cpu_flags(path: Path) -> set[str]:
    return set(path.read_text().split()) if path.exists() else set()
