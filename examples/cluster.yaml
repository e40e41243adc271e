# Three machines that ssh reaches. Put in your own, and run: raylite up examples/cluster.yaml
# docs/launcher.md describes every key.
cluster_name: lab

provider:
  type: local
  head_ip: 192.0.2.5
  worker_ips: [192.0.2.6, 192.0.2.7]

auth:
  ssh_user: ubuntu
  # ssh_private_key: ~/.ssh/id_ed25519

raylite:
  # wheels: ../wheelhouse  # raylite's wheel for each kind of host.
  use_index: true  # pip may download what raylite needs.

file_mounts:
  ~/word_count.py: word_count.py

setup_commands:
  - pip install pandas

# Optional. Without them, nodes start with what they find on their machines.
head_start_ray_commands:
  - raylite start --head --port=6379 --num-cpus=2

worker_start_ray_commands:
  - raylite start --address=$RAY_HEAD_IP:6379 --labels=disk=ssd
