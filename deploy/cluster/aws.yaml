# Baton on EC2: a router on the head, and a node type for each role. Set both ImageIds, then from
# the repository's root:
#
#     make install && . .venv/bin/activate && pip install boto3
#     ray up deploy/cluster/aws.yaml
#
# Ray's security group lets only ssh in from outside: open ports 8000 and 9000 to your clients.
# This file passes Ray's schema, but hasn't been launched. See docs/cluster.md.
cluster_name: baton
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # One zone, since every hand-off crosses the network.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    labels: {baton-role: router}
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-00000000000000000 # Ubuntu 24.04, with make and python3-venv.
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  prefill:
    labels: {baton-role: prefill}
    resources: {}
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: &gpu_image ami-00000000000000000 # The same, with NVIDIA's driver and CUDA toolkit.
      BlockDeviceMappings: *disk
  decode:
    labels: {baton-role: decode}
    resources: {}
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *gpu_image
      BlockDeviceMappings: *disk

file_mounts:
  ~/baton: .
rsync_exclude: [.git, .venv, __pycache__, ".*_cache", api-key, key.txt, "*.pem"]

setup_commands:
  - make -C ~/baton install
  - grep -q baton/.venv ~/.bashrc || echo 'export PATH=~/baton/.venv/bin:$PATH' >> ~/.bashrc
  # Whoever reaches Ray without its token could run code. The head's goes out with the repository.
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc ||
    echo 'export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=~/baton/ray-token' >> ~/.bashrc

head_setup_commands:
  - ~/baton/.venv/bin/python -m pip install boto3
  - >-
    umask 077; for file in ~/baton-key ~/baton/ray-token; do
    test -f $file || od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > $file; done
  - grep -q baton-key ~/.bashrc || echo 'export BATON_API_KEY=$(cat ~/baton-key)' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
    --object-store-memory=200000000
  - >-
    baton serve Qwen/Qwen3-8B --gpus-per-worker 1 --max-prefill 4 --max-decode 4
    --address auto --detach --host 0.0.0.0

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=200000000
