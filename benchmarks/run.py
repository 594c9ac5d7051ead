"""`python -m benchmarks.run [NAME...]` writes those rows of results/bench.json, or all.

Each side lives in a process of its own, so that its peak memory is its own. The two take
turns on the same cores, and the figure is the ratio of their median rates. A CPU with
bfloat16 then runs each row again without it.
"""

import json
import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.data import get_input_paths
from benchmarks.workloads import BENCHMARKS, DEVICE, Side, build
from capmill.runtime.device import has_bfloat16
from capmill.runtime.errors import make_unknown_name_error
from capmill.runtime.program import run_program
from capmill.settings.machine import count_usable_cores
from capmill.settings.registry import BACKBONES
from capmill.storage.files import Json, write_json

RESULTS = Path("results/bench.json")
# These hide bfloat16 from PyTorch. ONNX Runtime still uses the CPU's own int8 instructions.
_AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_sides: list[Side] = []  # of this process


def _start_side(name: str, ours: bool, scratch: Path) -> None:
    _sides.append(build(name, ours, scratch))
    if BENCHMARKS[name].warm:
        _sides[0].turn()


def _read_clock() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def _measure_rate() -> float:
    began = _read_clock()
    return _sides[0].turn() / (_read_clock() - began)


def _collect_statistics() -> Json:
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    facts: Json = {
        "precision": _sides[0].precision,
        "peak_memory_mb": round(peak / (1e6 if sys.platform == "darwin" else 1e3)),
    }
    if _sides[0].counts_arithmetic:
        with FlopCounterMode(display=False) as counter:
            units = _sides[0].turn()
        facts["gflops_each"] = counter.get_total_flops() / units / 1e9
    return facts


def measure_matrix_peak(precision: str) -> float:
    """GFLOP/s: the best of a large matrix product and the same product as a convolution."""
    a, b = torch.randn(2, 2048, 2048).to(DEVICE, getattr(torch, precision))
    picture = a.view(1, 32, 64, 2048).permute(0, 3, 1, 2)
    times = []
    for product in (lambda: a @ b.T, lambda: torch.conv2d(picture, b[..., None, None])) * 6:
        began = _read_clock()
        product()
        times.append(_read_clock() - began)
    return 2 * 2048**3 / min(times) / 1e9


def measure_row(name: str, scratch: Path) -> Json:
    spawn, benchmark = multiprocessing.get_context("spawn"), BENCHMARKS[name]
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        pools = {"capmill": ours, "baseline": theirs}
        for side, pool in pools.items():
            pool.submit(_start_side, name, side == "capmill", scratch).result()
        turns = [
            [pool.submit(_measure_rate).result() for pool in pools.values()]
            for _ in range(benchmark.turns)
        ]
        sides = {
            side: {"rate": statistics.median(rates), "spread": [min(rates), max(rates)]}
            | pool.submit(_collect_statistics).result()
            for (side, pool), rates in zip(pools.items(), zip(*turns, strict=True), strict=True)
        }
    mine = sides["capmill"]
    if name == "extract":
        mine["gflops_each"] = 8 * (BACKBONES["resnet50"].gflops + BACKBONES["xclip"].gflops)
    if "gflops_each" in mine:
        mine["matrix_peak_gflops"] = measure_matrix_peak(mine["precision"])
        mine["share_of_peak"] = mine["rate"] * mine["gflops_each"] / mine["matrix_peak_gflops"]
    machine = {
        "cpu": getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", platform.machine()),
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else None,
        "cores": count_usable_cores(),
        "system": platform.system(),
        "torch": torch.__version__,
    }
    figure = mine["rate"] / sides["baseline"]["rate"]
    unit = f"{benchmark.unit} a second"
    return {"figure": figure, "unit": unit, "warm": benchmark.warm, **sides, "machine": machine}


def record_row(name: str, row: Json) -> None:
    """The other rows stay as they are."""
    earlier = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    write_json(RESULTS, earlier | {name: row}, indent=1)


def main() -> int:
    names = sys.argv[1:] or list(BENCHMARKS)
    for name in set(names) - BENCHMARKS.keys():
        raise make_unknown_name_error("benchmark", name, BENCHMARKS)
    get_input_paths()
    uses_bfloat16 = has_bfloat16(DEVICE)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if uses_bfloat16 or not name.endswith("_bfloat16")):
            row = measure_row(name, Path(scratch))
            record_row(key := name if uses_bfloat16 else f"{name}_without_bfloat16", row)
            rates = f"{row['capmill']['rate']:,.2f} against {row['baseline']['rate']:,.2f} {row['unit']}"
            print(f"{key:38}{row['figure']:6.2f} times: {rates}", flush=True)
    if uses_bfloat16 and DEVICE.type == "cpu":
        command = [sys.executable, "-m", "benchmarks.run", *names]
        return subprocess.run(command, env=os.environ | _AVX2_ENVIRONMENT).returncode
    return 0


if __name__ == "__main__":
    sys.exit(run_program(main))
