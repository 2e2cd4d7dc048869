"""Repeatable torch, without lasting changes to the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def repeatable_torch(seed: int) -> Iterator[None]:
    """One thread: sums then have one order, and networks this small gain nothing by more."""
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]), threadpool_limits(1):
            torch.set_num_threads(1)
            # The tails of a sharp softmax are denormal, which slows a CPU several times over.
            torch.set_flush_denormal(True)
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
