# On each node, with its own RANK from 0:
# accelerate launch --config_file recipes/accelerate/many-nodes.yaml --num_machines NODES --num_processes ALL_GPUS \
#   --machine_rank RANK --main_process_ip ADDRESS_OF_NODE_0 recipes/coco.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # dpclip turns on bf16 itself, where the GPU has it
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
