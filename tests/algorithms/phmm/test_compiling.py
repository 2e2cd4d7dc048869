import os
import subprocess
import sys

SIGNATURES = """
import wayfold
from wayfold.algorithms.phmm import beam, compiling, forecasts, habits, split_merge
from wayfold.envs.store import simulate_store

forecasts.filter_visits.awaits_compiling = lambda: True
kernels = [forecasts.filter_visits, beam.resample_states, habits.fit_cvb0]
kernels += split_merge._allocate, split_merge._seat_pooled
compiling.compile_sampler()
compiling.compile_other_kernels()
print([len(kernel.signatures) for kernel in kernels])
wayfold.summarise(simulate_store(12, rate=1), cell=10, out="visits.parquet")
wayfold.MovementModel(chains=1, sweeps=20).fit("visits.parquet")
print([len(kernel.signatures) for kernel in kernels])
"""
AHEAD = """
import logging, time
from wayfold.algorithms.phmm import beam, compiling

logging.basicConfig(level=logging.INFO, format="%(message)s")
for _ in range(2):
    with compiling.compiling_sampler():
        compiling.compile_other_kernels()
        while beam.resample_states.awaits_compiling():
            time.sleep(0.1)
print(beam.resample_states.signatures)
"""


def python(program, **options):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


def test_the_tiny_model_compiles_what_a_real_fit_calls(tmp_path):
    assert python(SIGNATURES, cwd=tmp_path).stdout.splitlines() == ["[1, 1, 1, 1, 1]"] * 2


def test_only_the_first_fit_compiles_in_another_process_and_says_so(tmp_path):
    (tmp_path / "numba.py").write_text("raise SystemExit")  # A user's file must not be imported.
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    program = f"import sys; sys.path.remove('')\n{AHEAD}"
    done = python(program, cwd=tmp_path, env=variables, timeout=200)
    assert done.stdout == "[]\n"
    assert done.stderr.count("Compiling") == 1
