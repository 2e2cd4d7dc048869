import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def local_ray():
    """One real local Ray for a test module. Jobs find it running and leave it so."""
    from wayfold.distributed.runtime import ray_running

    with ray_running("local"):
        yield


@pytest.fixture(scope="session")
def wayfold_command():
    return str(Path(sys.executable).with_name("wayfold"))


@pytest.fixture
def run_wayfold(wayfold_command, tmp_path):
    """Run the installed command in the test's folder."""

    def run(*arguments):
        command = [wayfold_command, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run
