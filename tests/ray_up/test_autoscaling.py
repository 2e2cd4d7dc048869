"""Ray's real autoscalers, with its provider that starts each node as processes on this machine.

`make test-cluster` runs this, since `ray stop` ends every Ray that it can see.
"""

import json
import os
import subprocess
import time

import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)

import wayfold
from wayfold.core.options import ClusterOptions
from wayfold.distributed.cluster import Cluster, live_nodes

PATIENT = ClusterOptions(wait=600)
# Slower than wayfold's wait for a first answer from the autoscaler, as a cloud is.
SLOW_NODES = """
import time
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        time.sleep(20)
        super().create_node_with_resources_and_labels(*arguments, **options)
"""
CONFIG = {
    "cluster_name": "growing",
    "max_workers": 2,
    "idle_timeout_minutes": 5,
    "upscaling_speed": 1.0,
    **{key: {} for key in ("auth", "file_mounts")},
    **{key: [] for key in ("cluster_synced_files", "initialization_commands", "setup_commands")},
    **{key: [] for key in ("head_setup_commands", "worker_setup_commands")},
    **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands")},
    "provider": {
        "type": "external",
        "module": "slow_nodes.Provider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
    },
    "head_node_type": FAKE_HEAD_NODE_TYPE,
    "available_node_types": {
        FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 2},
    },
}


@pytest.fixture(params=["0", "1"], ids=["autoscaler v1", "autoscaler v2"])
def growing(request, network, tmp_path, monkeypatch):
    """A head with one CPU, and up to two workers with two each."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    # With this file in the home folder, Ray does not ask which cloud it is in.
    (config := tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(CONFIG))
    (tmp_path / "slow_nodes.py").write_text(SLOW_NODES)
    variables = {
        "PYTHONPATH": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        # `ray up` sets these three.
        "RAY_enable_autoscaler_v2": request.param,
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
    }
    start = "ray", "start", "--head", "--num-cpus=1", f"--autoscaling-config={config}"
    subprocess.run(start, env=os.environ | variables, check=True)
    ray.init("auto")
    yield
    ray.shutdown()
    subprocess.run(["ray", "stop", "--force"], check=True)


def test_the_cluster_grows_for_experts_as_far_as_it_can(growing, tmp_path):
    (config := tmp_path / "patient.toml").write_text(f"[cluster]\nwait = {PATIENT.wait}")
    experts = [f"wayfold.envs.experts:{name}" for name in ("numbering", "dense", "sparse")]
    wayfold.train(expert=experts, policy="none", config=config, out=tmp_path / "run")
    assert len(live_nodes()) == 2

    start = time.monotonic()
    Cluster(PATIENT).grow_to(50)
    assert len(live_nodes()) == 3
    assert time.monotonic() - start < PATIENT.wait / 4
    # No CPU stays reserved.
    assert ray.get(ray.remote(lambda: "ran").options(num_cpus=2).remote(), timeout=120) == "ran"
