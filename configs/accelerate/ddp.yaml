# Data parallel: every process holds the complete model. Add --num_processes to the launch command.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
