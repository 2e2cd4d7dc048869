# A Ray cluster on your own machines. Fill in the capitals, then run from this folder:
#   ray up cluster.yaml
# Each machine needs ssh, rsync, and Python 3.11 with venv. docs/cluster.md has the rest.
cluster_name: wayfold

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESSES]

auth:
  ssh_user: SSH_USER
  # Ray copies this private key to the head, so make one for the purpose.
  ssh_private_key: ~/.ssh/wayfold

file_mounts:
  ~/.wayfold/source: .
rsync_exclude: [.git]
rsync_filter: [.gitignore, .rayignore]

setup_commands:
  - python3.11 -m venv ~/.wayfold/venv
  # For a package source of your own, add its options after `pip install`.
  - cd ~/.wayfold/source && rm -rf build && ../venv/bin/pip install --constraint constraints.txt .
  - grep -qs .wayfold/venv ~/.bashrc || echo 'PATH=~/.wayfold/venv/bin:$PATH' >> ~/.bashrc

# Started in the home folder, where a node also finds its experts' private modules.
head_start_ray_commands:
  - ray stop
  # The second autoscaler leaves some of the listed workers unstarted.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
