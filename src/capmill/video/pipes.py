"""Interprocess messages whose arrays are sent as out-of-band pickle buffers.

A clip's frames can take 50 MB. Unpickling them in-band would take the process that feeds a GPU
longer than the GPU takes to process them.
"""

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def send_message(pipe: Connection, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    pipe.send((pickled, [buffer.raw().nbytes for buffer in buffers]))
    with open(pipe.fileno(), "wb", closefd=False) as stream:
        stream.writelines(buffer.raw() for buffer in buffers)


def receive_message(pipe: Connection) -> Any:
    pickled, sizes = pipe.recv()
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    for remaining in buffers:
        while remaining:
            if not (count := os.readv(pipe.fileno(), [remaining])):
                raise EOFError
            remaining = remaining[count:]
    return pickle.loads(pickled, buffers=buffers)
