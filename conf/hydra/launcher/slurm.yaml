# One Slurm job for each run, with one task on each node that starts the node's ranks.
# Needs the slurm extra. Other keys: hydra.launcher.partition, .account, .qos, .setup
defaults:
  - submitit_slurm

nodes: ${parallel.nnodes}
tasks_per_node: 1
gpus_per_node: ${parallel.nproc}
# Worked out from the run's plan. `python -m launcher plan --sbatch` shows them.
cpus_per_task: ${oc.select:job_needs.cpus_per_task,null}
mem_gb: ${oc.select:job_needs.mem_gb,null}
timeout_min: 240
# This long before the limit the run saves, and is then requeued and resumes.
signal_delay_s: 300
max_num_timeout: 100
stderr_to_stdout: true
