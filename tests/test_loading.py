import subprocess
import sys

import pytest

AS_ON_WINDOWS = """
import signal, sys
sys.modules["fcntl"] = None
del signal.SIGHUP
import wayfold
print(type(wayfold.load(sys.argv[1])).__name__, *{"ray", "torch"} & sys.modules.keys())
"""


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        ("format_1", "Agent"),
        ("fit_format_1", "MovementModel"),
        ("embed_format_1/visits", "DestinationModel"),
    ],
)
def test_a_run_loads_without_fcntl_ray_or_torch(run, kind, repository, tmp_path):
    command = [sys.executable, "-c", AS_ON_WINDOWS, repository / "tests" / "storage" / run]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == [kind]
