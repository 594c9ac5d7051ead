import random
import threading

import pytest

from capmill.runtime.prefetch import group_batches, prefetch_map


def test_batches_double_up_to_the_batch_size():
    batches = ["".join(batch) for batch in group_batches("abcdefghij", 4)]
    assert batches == ["a", "b", "cd", "efgh", "ij"]


def test_resuming_at_any_boundary_forms_the_remaining_batches():
    rng = random.Random(0)
    for _ in range(200):
        count, size = rng.randrange(1, 80), rng.randrange(1, 20)
        batches = list(group_batches(range(count), size))
        index = rng.randrange(len(batches))
        start = batches[index][0]
        assert list(group_batches(range(start, count), size, start)) == batches[index:]


def test_items_run_concurrently_and_results_keep_their_order():
    second_finished = threading.Event()

    def process_item(item):
        if item == 0:
            assert second_finished.wait(60)
        second_finished.set()
        return item

    assert list(prefetch_map(process_item, range(50), 2)) == list(range(50))


def test_a_result_arrives_while_the_input_is_blocked():
    received = threading.Event()

    def generate_items():
        yield 1
        assert received.wait(60)
        yield 2

    results = prefetch_map(str, generate_items(), 1)
    assert next(results) == "1"
    received.set()
    assert list(results) == ["2"]


def test_the_queue_is_bounded_and_closing_stops_the_producer():
    drawn, stopped = [], threading.Event()

    def generate_items():
        try:
            for item in range(1000):
                drawn.append(item)
                yield item
        finally:
            stopped.set()

    results = prefetch_map(str, generate_items(), 2, depth=5)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    results.close()
    del results
    assert stopped.wait(60) and len(drawn) <= 3 + 5 + 1


def test_an_error_of_the_input_follows_the_earlier_results():
    results = prefetch_map(str, (1 // n for n in (1, 1, 0, 1)), 2)
    assert [next(results), next(results)] == ["1", "1"]
    with pytest.raises(ZeroDivisionError):
        next(results)
