# FSDP2, equivalent to ZeRO-3: weights are sharded too, and each layer is gathered only while it runs.
# Add --num_processes to the launch command.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
