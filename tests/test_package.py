"""What a wheel, an sdist and `ray up` take from a checkout in which a user has been working."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from ray.autoscaler._private.command_runner import SSHCommandRunner

import wayfold

CLUSTERS = "cluster.yaml", "examples/cloud.yaml"
FOR_INSTALLING = {
    *("LICENSE", "MANIFEST.in", "README.md"),
    *("constraints.txt", "pyproject.toml", "setup.py"),
}
STRAYS = (
    *("team.py", "tracks.parquet", ".env", "NOTICE.txt", "AUTHORS", "tests/test_mine.py"),
    *("envs/my_env.py", "tracks/monday.csv", "reports/templates/mine.html"),
    *("mine/__init__.py", "mine/errors.py", "mine/envs/store.py", "envs/mine/__init__.py"),
    "build/lib/wayfold/team.py",  # An earlier build leaves this and the next.
    "wayfold.egg-info/SOURCES.txt",
)
STALE = "Run `make manifest` after adding, moving or removing a file."


@pytest.fixture(scope="module")
def tracked(repository):
    return subprocess.check_output(["git", "ls-files"], cwd=repository, text=True).splitlines()


@pytest.fixture(scope="module")
def package(tracked):
    folders = {name.split("/")[0] for name in tracked if name.endswith("/__init__.py")}
    nested = {name for name in tracked if name.split("/")[0] in folders}
    top = {name for name in tracked if name.endswith(".py") and "/" not in name}
    return nested | (top - {"setup.py"}) | {"py.typed"}


@pytest.fixture(scope="module")
def checkout(repository, tracked, tmp_path_factory):
    """A copy without git, and with the user's own files."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in [*tracked, *STRAYS]:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text("team.py\ntracks.parquet\n")
    for name in tracked:
        shutil.copy(repository / name, copy / name)
    return copy


def build(kind, source, folder):
    command = [sys.executable, "-m", "build", kind, "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True)
    return next(folder.iterdir())


def packed(wheel):
    return {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built in place, as `pip install .` builds it."""
    return build("--wheel", checkout, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_wayfold_and_nothing_else(package, wheel):
    assert packed(wheel) == {f"wayfold/{name}" for name in package}, STALE
    assert not [name for name in ZipFile(wheel).namelist() if Path(name).name in STRAYS]


def test_the_sdist_holds_wayfold_and_nothing_else(package, checkout, tmp_path):
    with tarfile.open(build("--sdist", checkout, tmp_path)) as sdist:
        names = {file.name.partition("/")[2] for file in sdist if file.isfile()}
    written_by_setuptools = {"PKG-INFO", "setup.cfg", "wayfold.egg-info/SOURCES.txt"}
    assert names - written_by_setuptools == package | FOR_INSTALLING, STALE


def copy_mounts(cluster, folder, home):
    """Runs rsync from `folder` as `ray up` does, with Ray's own arguments but without ssh."""
    config = yaml.safe_load(cluster.read_text())
    filters = SSHCommandRunner._create_rsync_filter_args(None, config)
    for target, source in config["file_mounts"].items():
        target = home / target.removeprefix("~/")
        target.parent.mkdir(parents=True, exist_ok=True)
        source += "/" * (folder / source).is_dir()
        subprocess.run(["rsync", "-avz", *filters, source, target], cwd=folder, check=True)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_ray_up_copies_wayfold_and_nothing_else(cluster, package, checkout, tmp_path):
    copy_mounts(checkout / cluster, checkout, tmp_path)
    source = tmp_path / ".wayfold" / "source"
    copied = {str(file.relative_to(source)) for file in tmp_path.rglob("*") if file.is_file()}
    assert copied == package | FOR_INSTALLING | {"cluster.exclude"}, STALE


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_ray_up_from_another_folder_copies_nothing(cluster, checkout, tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        copy_mounts(checkout / cluster, checkout / "mine", tmp_path)
    assert not any(file.is_file() for file in tmp_path.rglob("*"))


def test_a_checkout_has_the_version_of_the_nodes_that_installed_it(checkout, wheel, tmp_path):
    ZipFile(wheel).extractall(tmp_path / "node")
    (tmp_path / "laptop").mkdir()
    (tmp_path / "laptop" / "wayfold").symlink_to(checkout)
    code = "from wayfold.distributed.versions import *; print(own_version())"
    node, laptop = (
        subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path / name)
        for name in ("node", "laptop")
    )
    assert node == laptop


@pytest.mark.slow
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
