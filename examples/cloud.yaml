# A cluster on AWS that grows with its jobs. This file has not been launched.
# From the checkout, with boto3 installed: ray up examples/cloud.yaml
# Nodes take minutes to start, so set cluster.wait = 900 in the job's --config file.
cluster_name: wayfold
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
auth:
  ssh_user: admin

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image DEBIAN_12_AMI
      BlockDeviceMappings: &disk [{DeviceName: /dev/xvda, Ebs: {VolumeSize: 60}}]
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}  # Chains and trials outlive a node that is taken back.

# Files are copied before any command runs, so the image must have rsync.
file_mounts:
  ~/.wayfold/source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore, .rayignore]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3.11-venv
  - python3.11 -m venv ~/.wayfold/venv
  - cd ~/.wayfold/source && rm -rf build && ../venv/bin/pip install --constraint constraints.txt . boto3
  - grep -qs .wayfold/venv ~/.bashrc || echo 'PATH=~/.wayfold/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
