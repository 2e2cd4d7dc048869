"""Seeding torch and choosing its device, without changing the caller's own torch settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def repeatable_torch(seed: int) -> Iterator[None]:
    """Seed torch, and use one thread so that sums have a fixed order. More gain nothing here."""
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


def on_any_gpu() -> AbstractContextManager[object]:
    """Inside, `torch.as_tensor` and new layers are on the GPU, if there is one."""
    return torch.device("cuda") if torch.cuda.is_available() else nullcontext()
