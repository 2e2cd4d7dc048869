"""Kernels and helpers, and their cache in new processes, as after an upgrade."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from wayfold.algorithms.kernels import inlined, kernel

HELPERS = """
from typing import NamedTuple
import numpy as np
from wayfold.algorithms.kernels import inlined, kernel

SCALE, OFFSET, UNUSED = 10, 20, 30
ONES = np.ones(60)
TABLE = np.arange(5_000)

class Span(NamedTuple):
    start: int
    end: int

@inlined
def innermost(): return 40

@inlined
def helper(): return innermost()

@kernel
def other_kernel(step=50): return step

@inlined
def steady(): return np.sum(ONES)
"""
KERNELS = """
import helpers
from helpers import SCALE, TABLE, helper, other_kernel, steady
from wayfold.algorithms.kernels import kernel

@kernel
def constant(_): return SCALE
@kernel
def attribute(_): return helpers.OFFSET
@kernel
def array(_): return TABLE[2_500]
@kernel
def nested_helper(_): return helper()
@kernel
def default(_): return other_kernel()
@kernel
def field(span): return span.end
@kernel
def unrelated(_): return steady()
"""
FIRST = {
    "constant": 10,
    "attribute": 20,
    "array": 2_500,
    "nested_helper": 40,
    "default": 50,
    "field": 2,
    "unrelated": 60,
}
CALL = """
import json, sys, helpers, kernels
called = {name: getattr(kernels, name) for name in sys.argv[1:]}
span = helpers.Span(start=1, end=2)
values = {name: one(span if name == "field" else 0) for name, one in called.items()}
print(json.dumps([values, [name for name, one in called.items() if one.stats.cache_hits]]))
"""
NAMES = """
import importlib, sys
from wayfold.algorithms.kernels import Kernel
for module in map(importlib.import_module, sys.argv[1:]):
    print(*(it._cache._current_name for it in vars(module).values() if isinstance(it, Kernel)))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


def call(folder, names, **variables):
    """The kernels' values, and the names of those that came from the cache."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": "", **variables}
    command = [sys.executable, "-B", "-c", CALL, *names]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_a_kernel_is_compiled_again_only_if_something_in_it_has_changed(folder):
    assert call(folder, FIRST) == [FIRST, []]
    files = len([*folder.glob("__pycache__/*")])
    changed = HELPERS
    for old, new in {
        "10, 20, 30": "11, 21, 31",
        "np.arange(5_000)": "np.arange(5_000); TABLE[2_500] = 7",
        "return 40": "return 41",
        "step=50": "step=51",
        "start: int\n    end: int": "end: int\n    start: int",
    }.items():
        changed = changed.replace(old, new)
    (folder / "helpers.py").write_text(changed)
    second = FIRST | {"constant": 11, "attribute": 21, "array": 7}
    second |= {"nested_helper": 41, "default": 51}
    assert call(folder, FIRST) == [second, ["unrelated"]]
    # Outdated code is removed. Only `field` has gained an index and code, for the new Span.
    assert len([*folder.glob("__pycache__/*")]) == files + 2

    (folder / "kernels.py").write_text(f"# A comment moves every line.\n{KERNELS}")
    assert call(folder, FIRST) == [second, [*FIRST]]


def test_a_kernel_is_compiled_again_if_its_helper_has_moved(folder):
    call(folder, ["nested_helper"])
    (folder / "helpers.py").rename(folder / "moved.py")
    (folder / "helpers.py").write_text("from moved import *")
    assert call(folder, ["nested_helper"]) == [{"nested_helper": 40}, []]


def test_a_cache_that_a_power_cut_left_as_zeros_is_written_again(folder):
    call(folder, ["constant"])
    for file in folder.glob("__pycache__/*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert call(folder, ["constant"]) == [{"constant": 10}, []]
    assert call(folder, ["constant"]) == [{"constant": 10}, ["constant"]]


def test_kernels_run_where_no_cache_can_be_written(folder):
    """A file in a folder's place stops root too, which permissions would not."""
    (blocked := folder / "__pycache__").touch()
    (temporary := folder / "tmp").mkdir()
    variables = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "TMPDIR": str(temporary)}
    assert call(folder, ["constant"], **variables) == [{"constant": 10}, []]
    assert not [*temporary.iterdir()]


@pytest.mark.slow
def test_the_kernels_of_wayfold_have_the_same_cache_files_in_every_process(repository):
    """A constant whose repr holds an address would have its kernel compiled at every run."""
    modules = [
        ".".join(["wayfold", *file.relative_to(repository).with_suffix("").parts])
        for package in repository.glob("*/__init__.py")
        for file in package.parent.rglob("*.py")
        if "kernels import" in file.read_text()
    ]
    command = [sys.executable, "-c", NAMES, *modules]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert first == second != []


def test_a_process_waits_for_the_kernel_that_another_is_compiling(folder):
    with ThreadPoolExecutor(3) as pool:
        calls = list(pool.map(partial(call, folder), [["unrelated"]] * 3))
    assert sorted(cached for _, cached in calls) == [[], ["unrelated"], ["unrelated"]]


def test_a_helper_is_compiled_once_for_all_integers_and_keeps_their_values():
    @inlined
    def half(number):
        return number >> 1

    @kernel
    def halves(small, large):
        return half(small[0]), half(-7), half(len(small)), half(large[0])

    found = halves(np.array([255], np.uint8), np.array([2**64 - 2], np.uint64))
    assert found == (127, -4, 0, 2**63 - 1)
    assert sorted(str(kind) for (kind,) in half.signatures) == ["int64", "uint64"]
    assert half(np.array([5, 8])).tolist() == [2, 4]
