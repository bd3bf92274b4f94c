# Also gives real DDP on a CPU, over gloo. Set the count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
mixed_precision: 'no'  # tooltune picks the precision itself.
