"""TensorBoard event files for a training run."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from capmill.models.card import Epoch


@contextmanager
def open_event_writer(directory: Path) -> Iterator[Callable[[Epoch], None]]:
    """Replace any existing event file; a resumed run rewrites its completed epochs.

    Unlike SummaryWriter, this has no background thread, so a full disk raises and does not hang.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for stale_path in directory.glob("events.out.tfevents.*.capmill"):
        stale_path.unlink()
    path = directory / f"events.out.tfevents.{time.time():.0f}.capmill"
    with closing(RecordWriter(path.open("wb", buffering=0))) as writer:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

        def write_epoch(epoch: Epoch) -> None:
            scalars = {
                "train/loss": epoch.loss,
                "train/learning_rate": epoch.learning_rate,
                "val/CIDEr": epoch.cider,
                f"val/{epoch.metric}": epoch.score,
            }
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            event = Event(wall_time=time.time(), step=epoch.epoch, summary=Summary(value=values))
            writer.write(event.SerializeToString())

        yield write_epoch
