#!/bin/bash
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#
# --mem=0 asks for all of each node's RAM, which --exclusive alone does not.
#
# sbatch --gpus-per-node=8 finetune.sbatch train.py --bf16 ...
#
# Every node checks itself and meets the others. Then all of them launch, or none does and the job ends with 125.

master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun preflight run --peers -- \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$master:29400" "$@"
