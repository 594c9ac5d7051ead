import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

from capmill.video.pipes import receive_message, send_message


def test_arrays_of_any_layout_round_trip_in_order():
    frames = np.random.default_rng(0).integers(0, 256, (40, 240, 320, 3), np.uint8)
    arrays = [frames, frames[::3], frames.T, np.empty((0, 3)), np.float32([1.5, -2]), frames]
    receiver, sender = Pipe()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [send_message(sender, message) for message in (None, arrays, "next")])
        first, received, last = (receive_message(receiver) for _ in range(3))
    assert (first, last) == (None, "next")
    for sent, actual in zip(arrays, received, strict=True):
        np.testing.assert_array_equal(actual, sent, strict=True)
    assert received[0] is received[-1] and received[0].flags.writeable


def test_a_closed_sender_raises_instead_of_returning_a_partial_array():
    receiver, sender = Pipe()
    sender.send((pickle.dumps(np.ones(100), 5, buffer_callback=lambda _: None), [800]))
    sender.close()
    with pytest.raises(EOFError):
        receive_message(receiver)
