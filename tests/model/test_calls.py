"""Calls that are put off."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from treadle.kernels.cpu.calls import call, queued


def test_calls_keep_their_order_and_wait_for_the_outermost_queue():
    made = []
    with queued():
        call(made.append, 1)
        with queued():
            call(made.append, 2)
        call(made.append, 3)
        assert made == []
    call(made.append, 4)
    assert made == [1, 2, 3, 4]


def test_a_waiting_call_keeps_its_memory():
    seen = []
    with queued():
        tensor = torch.empty(3)
        still_there = weakref.ref(tensor)
        call(lambda: seen.append(still_there() is not None), holding=tensor)
        del tensor
    assert seen == [True]
    assert still_there() is None


def test_an_error_drops_the_queue_and_later_calls_run_at_once():
    made = []

    def fail():
        with queued():
            call(made.append, "dropped")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    call(made.append, "later")
    assert made == ["later"]


def test_another_threads_calls_do_not_wait():
    made = []
    with queued(), ThreadPoolExecutor(1) as pool:
        pool.submit(call, made.append, 1).result()
        assert made == [1]
