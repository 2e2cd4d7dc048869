"""Three hosts made of namespaces, and a real `ray up` on them. This process plays the laptop."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ADDRESSES = {"head": "10.77.0.10", "keeper": "10.77.0.11", "victim": "10.77.0.12"}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4_000:] + done.stderr[-4_000:]
    return done.stdout


def wait_for(condition, seconds=600):
    until = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < until
        time.sleep(0.2)
    return found


class Host:
    def __init__(self, name, folder, checkout, key):
        self.address, self.home = ADDRESSES[name], folder / "home"
        (self.home / ".ssh").mkdir(parents=True)
        (folder / "tmp").mkdir()
        shutil.copy(f"{key}.pub", self.home / ".ssh" / "authorized_keys")
        shutil.copy(key, folder / "key")
        namespaces = "--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"
        script = Path(__file__).with_name("host.sh")
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", *namespaces, "bash", script, name, self.address, folder, checkout],
                stderr=log,
            )
        wait_for((folder / "waiting").exists, 10)
        peer = "peer", "name", "eth0", "netns", self.process.pid
        run("ip", "link", "add", name, "master", "lan", "up", "type", "veth", *peer)

    def commands(self):
        names = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                names.append(process.name())
        return names

    def kill(self):
        self.process.kill()
        self.process.wait()


class Laptop:
    """Runs Ray's commands from the checkout, with a home folder of its own."""

    wait_for = staticmethod(wait_for)

    def __init__(self, folder, checkout):
        self.folder, self.checkout, self.key = folder, checkout, folder / ".ssh" / "wayfold"
        self.key.parent.mkdir()
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        self._environment = {
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        self.yaml = folder / "cluster.yaml"
        text = (checkout / "cluster.yaml").read_text()
        for blank, filled in {
            "HEAD_ADDRESS": ADDRESSES["head"],
            "WORKER_ADDRESSES": f"{ADDRESSES['keeper']}, {ADDRESSES['victim']}",
            "SSH_USER": "root",
            "~/.ssh/wayfold": str(self.key),  # ssh takes no notice of HOME.
            "/pip install": "/pip install --no-compile --no-index --find-links /run/wheels",
        }.items():
            assert text.count(blank) == 1
            text = text.replace(blank, filled)
        self.yaml.write_text(text)

    def ray(self, *arguments):
        return run("ray", *arguments, cwd=self.checkout, env=self._environment, timeout=1_800)

    def start(self, *arguments):
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                ["ray", *map(str, arguments)], env=self._environment, stdout=log, stderr=log
            )


@pytest.fixture(scope="session")
def network():
    if socket.if_nameindex() != [(1, "lo")]:
        pytest.exit("Run `make test-cluster`, which gives this test a network of its own.", 2)
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "lan", "up", "type", "bridge")
    run("ip", "address", "add", "10.77.0.1/24", "dev", "lan")


@pytest.fixture(scope="module")
def laptop(network, tmp_path_factory, repository):
    """Its checkout also holds files of the user's."""
    checkout = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", cwd=repository).splitlines():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(repository / name, checkout / name)
    for name in "stray.py", "stray.parquet", "envs/stray.py":
        (checkout / name).touch()
    return Laptop(tmp_path_factory.mktemp("laptop"), checkout)


@pytest.fixture(scope="module")
def hosts(laptop, tmp_path_factory, repository):
    found = {
        name: Host(name, tmp_path_factory.mktemp(name), repository, laptop.key)
        for name in ADDRESSES
    }
    yield found
    for host in found.values():
        host.kill()
        shutil.rmtree(host.home / ".wayfold", ignore_errors=True)  # Gigabytes each.
