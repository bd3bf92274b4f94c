# On each node, pass --machine_rank and --main_process_ip. output_dir must be on a shared file system.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
mixed_precision: 'no'  # tooltune picks the precision itself.
