# Baton on machines of your own. Set the addresses and the user, then from the repository's root:
#
#     ray up deploy/cluster/local.yaml
#
# Each machine needs sshd, rsync, make and Python 3.11 to 3.13 with venv. See docs/cluster.md.
cluster_name: baton

provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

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
  # Each machine's role, by its address: prefill, decode or router. Join several with |.
  - >-
    case " $(hostname -I) " in
    *" 10.0.0.1 "*) echo prefill;;
    *) echo decode;;
    esac > ~/baton-role

head_setup_commands:
  - >-
    umask 077; for file in ~/baton-key ~/baton/ray-token; do
    test -f $file || od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > $file; done
  - grep -q baton-key ~/.bashrc || echo 'export BATON_API_KEY=$(cat ~/baton-key)' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Ray's newer autoscaler starts no workers with this provider.
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
    --object-store-memory=200000000 --labels=baton-role=$(cat ~/baton-role)
  # Name the device: while this starts, only the head has joined. For GPUs: --gpus-per-worker 1.
  - >-
    baton serve HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --prefill 1 --decode 1
    --address auto --detach --host 0.0.0.0

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
    --object-store-memory=200000000 --labels=baton-role=$(cat ~/baton-role)
