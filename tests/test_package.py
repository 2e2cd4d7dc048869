import os
import shutil
import subprocess
import sys
import sysconfig
from zipfile import ZipFile

import pytest

import wayfold


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from a copy, since setuptools leaves its scratch files beside the source."""
    copy = tmp_path_factory.mktemp("wheel") / "source"
    shutil.copytree(
        repository, copy, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", copy], check=True)
    return next((copy / "dist").glob("*.whl"))


def test_the_wheel_holds_the_source_and_nothing_else(repository, wheel):
    packages = [file.parent for file in repository.glob("*/__init__.py")]
    source = [repository / "py.typed", *repository.glob("*.py")]
    source += [
        file for folder in packages for file in folder.rglob("*") if file.suffix in (".py", ".html")
    ]
    packed = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"wayfold/{file.relative_to(repository)}" for file in source}


def test_train_runs_from_the_installed_wheel(wheel, tmp_path):
    """In a new environment that borrows this one's libraries, but not its link to the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    scripts = tmp_path / "env" / "bin"
    install = "--python", scripts / "python", "install", "--no-deps", "--no-index", wheel
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    subprocess.run(
        [scripts / "wayfold", "train", "--policy", "none", "--out", "run"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")},
        check=True,
    )
    assert wayfold.load(tmp_path / "run").encoder.task_count == 5


def test_every_public_name_resolves():
    assert all(getattr(wayfold, name).__name__ == name for name in wayfold.__all__)
