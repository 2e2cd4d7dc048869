"""Each fingerprint is taken in a process of its own, as on a resumed job."""

import os
import subprocess
import sys

import pytest

FILES = {
    "world.py": "from parts import floor\ndef make():\n    import lazy\n    return floor.Floor()",
    "lazy.py": "import importlib\nextra = importlib.import_module('dynamic')",
    "dynamic.py": "WAGE = 1",
    "unused.py": "WAGE = 1",
    "parts/floor.py": "from wayfold.envs.grid import *\nfrom . import pay\nFloor = ReferenceGrid",
    "parts/pay.py": "WAGE = 1  # a day",
    "script.py": """
import logging, sys
from gymnasium.wrappers import TimeLimit, TransformReward
from wayfold.envs.grid import ReferenceGrid
from wayfold.envs.factory import EnvSource

WAGES, NAMES, calls, log = {"day": 1}, {"a", "b", "c"}, [], logging.getLogger()

class Mine(ReferenceGrid):
    made = 0

    def __init__(self):
        super().__init__(size=5)
        Mine.made += 1
        calls.append(log.name in NAMES)

def paying(factor):
    return lambda: TransformReward(TimeLimit(Mine(), 9), lambda paid: paid * factor * WAGES["day"])

resume = False
for env in ("world:make", paying(2), paying(2)):
    print(EnvSource.of(env, {}, 10).fingerprint)
""",
}


def fingerprints(folder, name="", old="", new=""):
    (folder / "parts").mkdir(exist_ok=True)
    for path, text in FILES.items():
        (folder / path).write_text(text.replace(old, new) if path == name else text)
    variables = os.environ | {"PYTHONHASHSEED": "random"}
    command = [sys.executable, "-B", "script.py"]
    module, script, again = subprocess.check_output(command, cwd=folder, env=variables).split()
    assert again == script
    return {"module": module, "script": script}


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return fingerprints(tmp_path_factory.mktemp("unchanged"))


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (("parts/pay.py", "1", "2"), ["module"]),
        (("dynamic.py", "1", "2"), ["module"]),
        (("parts/pay.py", "a day", "a week"), []),
        (("unused.py", "1", "2"), []),
        (("script.py", "resume = False", "\n\nresume = True"), []),
        (("script.py", "size=5", "size=6"), ["script"]),
        (("script.py", '"day": 1', '"day": 3'), ["script"]),
        (("script.py", "paying(2)", "paying(3)"), ["script"]),
    ],
)
def test_only_an_edit_to_code_in_use_changes_a_fingerprint(unchanged, tmp_path, edit, changed):
    found = fingerprints(tmp_path, *edit)
    assert [name for name in found if found[name] != unchanged[name]] == changed
