"""Each use of Ray's private parts, against the installed Ray."""

import logging
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
import ray

from wayfold.distributed import ray_private
from wayfold.distributed.runtime import ray_running


def test_only_this_file_reaches_into_ray_or_torch(repository):
    private = re.compile(r"\b(ray|torch)[\w.]*\.(_[a-z]|experimental|autoscaler)|unittest")
    sources = re.findall(r"^include (\S+\.py)$", (repository / "MANIFEST.in").read_text(), re.M)
    imports = {
        name: re.findall(r"^ *(?:from|import) .*", (repository / name).read_text(), re.M)
        for name in sources
    }
    reaching = {name for name, lines in imports.items() if any(map(private.search, lines))}
    assert reaching == {"distributed/ray_private.py"}
    assert not any("unittest" in line for line in imports["distributed/ray_private.py"])


def test_tasks_run_without_the_log_monitor():
    with ray_private.no_log_monitor(), ray_running("local"):
        started = psutil.Process().children(recursive=True)
        scripts = {Path(word).name for process in started for word in process.cmdline()}
        assert "raylet" in scripts
        assert "log_monitor.py" not in scripts
        assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_no_cluster_is_found_where_none_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", set)  # Other tests run Rays.
    with pytest.raises(ConnectionError):
        ray_private.auto_address()


def test_a_local_ray(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    earlier = psutil.Process().children(recursive=True)
    with ray_running("local"):
        started = set(psutil.Process().children(recursive=True)) - set(earlier)
        listening = [
            connection.laddr.ip
            for process in started
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        scripts = {Path(word).name for process in started for word in process.cmdline()}
        assert scripts & {"dashboard.py", "monitor.py", "log_monitor.py"} == {"log_monitor.py"}
        assert list(tmp_path.glob("wayfold-ray-*/session_*"))
        assert ray_private.is_this_machine_a_node()
        assert not ray_private.can_nodes_join()
        assert not ray_private.is_ray_client()
        assert not ray_private.are_nodes_starting()

        ray.get(ray.remote(ray_private.put_value).remote(b"key", b"value"))
        assert ray_private.get_value(b"key") == b"value"
        ray_private.delete_value(b"key")
        assert ray_private.get_value(b"key") is None

    alive = psutil.wait_procs(started, timeout=2)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    assert ray_private.can_nodes_join()


def test_rllibs_deprecation_warnings_are_silenced():
    from ray.rllib.core.rl_module.rl_module import deprecation_warning

    ray_private.silence_rllib()
    assert not deprecation_warning.__globals__["logger"].isEnabledFor(logging.WARNING)
