"""How much slower a training step is beside another job that wants the same cores.

    python -m benchmarks.contention

Run it on a quiet machine with two cores or more. Each row is one `GOMP_SPINCOUNT`. It gives the
step time alone, and the slowdown beside an identical job and beside one with PyTorch's defaults.
Fair scheduling gives a slowdown of 2. The weights' hash must be the same in every row.
"""

import hashlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from capmill.runtime.program import SPIN_COUNT
from capmill.settings.machine import count_usable_cores

SPIN_COUNTS = {"capmill": SPIN_COUNT, "minimal spin": 100, "PyTorch": 300_000}
SECONDS = 3  # of each measurement
_CLIPS, _WORDS, _POINTS, _WIDTH = 64, 2000, 8, 768


def build_training_step() -> tuple[Callable[[], object], str]:
    """Return a step of `quick`, whose short kernels are most affected, and a hash after 3 steps."""
    import numpy as np
    import torch

    from capmill.features.bank import FeatureBank
    from capmill.features.spec import FeatureSpec
    from capmill.models.base import TrainingTask
    from capmill.plan.experiments.resolver import get_builtin_resolver
    from capmill.runtime.device import retain_freed_memory, select_precision
    from capmill.settings.registry import load_model_class
    from capmill.text.vocabulary import build_vocabulary
    from capmill.training.trainer import Trainer

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    retain_freed_memory()
    rng, device = np.random.default_rng(0), torch.device("cpu")
    quick = get_builtin_resolver().resolve_model("msvd", "quick")
    words = rng.integers(_WORDS, size=(_CLIPS, 20, 9))
    captions = [[" ".join(f"w{word}" for word in caption) for caption in clip] for clip in words]
    features = list(rng.standard_normal((_CLIPS, _POINTS, _WIDTH)).astype(np.float16))
    task = TrainingTask(
        network=quick.network,
        training=quick.training,
        seed=0,
        streams={"image": FeatureSpec(points=_POINTS, kind="vectors")},
        features=FeatureBank({"image": features}, [None] * _CLIPS),
        captions=captions,
        vocabulary=build_vocabulary(captions, **quick.text.to_dict())[0],
        starting_model=None,
        device=device,
        precision=select_precision("auto", device),
    )
    torch.manual_seed(0)
    model = load_model_class(quick.model).create(task)
    batches = model.batches(task)
    trainer = Trainer(model, task.training, task.precision, device, batches.steps)
    step_indices = itertools.cycle(range(batches.steps))

    def run_step() -> object:
        return trainer.step(batches.batch(0, next(step_indices)), 1e-4)

    for _ in range(3):
        run_step()
    weights = b"".join(x.detach().float().numpy().tobytes() for x in trainer.weights.values())
    return run_step, hashlib.sha256(weights).hexdigest()[:8]


def serve_timings() -> None:
    """Print the hash, then measure and print the step time once per line of standard input."""
    run_step, weights = build_training_step()
    print(weights, flush=True)
    for _ in sys.stdin:
        start_time, step_count = time.perf_counter(), 0
        while time.perf_counter() - start_time < SECONDS:
            run_step()
            step_count += 1
        print((time.perf_counter() - start_time) / step_count, flush=True)


@contextmanager
def start_job(spin_count: int) -> Iterator[subprocess.Popen[str]]:
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"GOMP_SPINCOUNT": str(spin_count), "OMP_NUM_THREADS": str(count_usable_cores())}
    command = [
        sys.executable,
        "-c",
        "from benchmarks.contention import serve_timings; serve_timings()",
    ]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


def measure_step_seconds(*jobs: subprocess.Popen[str]) -> list[float]:
    """Return the step time of each job, with all of `jobs` running concurrently."""
    for process in jobs:
        print(file=process.stdin, flush=True)
    return [float(process.stdout.readline()) for process in jobs]


def main() -> None:
    print(
        f"{f'{count_usable_cores()} threads a job':18}     alone  beside its kind  beside PyTorch  weights"
    )
    with start_job(SPIN_COUNTS["PyTorch"]) as default_job:
        default_job.stdout.readline()
        for name, spin_count in SPIN_COUNTS.items():
            with start_job(spin_count) as first, start_job(spin_count) as second:
                hashes = {process.stdout.readline().strip() for process in (first, second)}
                (alone,) = measure_step_seconds(first)
                with_same = sum(measure_step_seconds(first, second)) / 2
                with_default, _ = measure_step_seconds(first, default_job)
            print(
                f"{name:18}{1000 * alone:7.1f} ms{with_same / alone:11.1f} times"
                f"{with_default / alone:10.1f} times  {' '.join(hashes)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
