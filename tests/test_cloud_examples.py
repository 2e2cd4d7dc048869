"""The examples for AWS and Kubernetes leave nothing to those of Ray's defaults that are open."""

import pytest
import yaml
from ray.autoscaler._private.util import validate_config


@pytest.fixture(scope="module")
def example(repository):
    return lambda name: yaml.safe_load((repository / "examples" / name).read_text())


def test_ray_makes_no_group_or_role_and_keeps_no_disk(example):
    cloud, access = example("cloud.yaml"), example("cloud-access.yaml")["Resources"]
    validate_config({"cluster_synced_files": [], **cloud})
    nodes = {name: one["node_config"] for name, one in cloud["available_node_types"].items()}
    assert cloud["provider"]["cache_stopped_nodes"] is False
    for node in nodes.values():
        assert node["SecurityGroupIds"]
        assert [disk["Ebs"]["DeleteOnTermination"] for disk in node["BlockDeviceMappings"]] == [
            True
        ]
    profile = access["HeadProfile"]["Properties"]["InstanceProfileName"]
    assert nodes[cloud["head_node_type"]]["IamInstanceProfile"] == {"Name": profile}


def test_the_head_can_stop_only_the_instances_of_its_own_cluster(example):
    role = example("cloud-access.yaml")["Resources"]["HeadRole"]["Properties"]
    (policy,) = role["Policies"]
    rules = policy["PolicyDocument"]["Statement"]
    own = {"aws:ResourceTag/ray-cluster-name": example("cloud.yaml")["cluster_name"]}
    stopping = [rule for rule in rules if "ec2:TerminateInstances" in rule["Action"]]
    assert [rule["Condition"] for rule in stopping] == [{"StringEquals": own}]
    assert not any("*" in str(rule["Action"]) or "s3:" in str(rule["Action"]) for rule in rules)


def test_the_kubernetes_cluster_asks_for_a_token(example):
    assert example("kuberay.yaml")["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
