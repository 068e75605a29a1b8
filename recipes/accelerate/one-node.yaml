# accelerate launch --config_file recipes/accelerate/one-node.yaml --num_processes GPUS recipes/coco.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # dpclip turns on bf16 itself, where the GPU has it
num_machines: 1
num_processes: 8
use_cpu: false
