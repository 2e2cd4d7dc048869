"""Chains as Ray tasks."""

import time

import numpy as np

from wayfold.algorithms.phmm.chains import ChainTask
from wayfold.distributed.chains import RayChainRunner
from wayfold.distributed.cluster import Cluster


def test_an_error_cancels_no_task_since_ray_can_then_abort_the_process(local_ray, tmp_path):
    def work(_, number):
        while number and not (tmp_path / "go").exists():
            time.sleep(0.01)
        (tmp_path / str(number)).touch()

    def next_task(number):
        return ChainTask(work, (number,))

    results = RayChainRunner(Cluster()).run_tasks(np.zeros(1), 2, next_task)
    assert next(results).number == 0
    results.close()
    time.sleep(0.5)  # A cancellation would have arrived by now.
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 30
    while not (tmp_path / "1").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
