#!/bin/bash
# A scheduled sweep of the fabric. Say how many nodes and GPUs, as a step gets only those that the
# job asked for. Arguments go to `preflight fabric`:
#
#   sbatch --nodes=16-512 --gpus-per-node=8 preflight-fabric.sbatch --server https://head:8420
#
# Put that line in a crontab or scrontab. To store each run, and so block what it convicts, keep a
# tester's token in ~/.config/preflight/token (mode 600), or in the file that PREFLIGHT_TOKEN_FILE
# names, or in PREFLIGHT_TOKEN. PREFLIGHT_COMMAND is the path of `preflight`, if PATH lacks it.
#
#SBATCH --job-name=preflight-fabric
#SBATCH --output=preflight-fabric-%j.out
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --no-requeue
#SBATCH --time=30
set -euo pipefail

# A token on a command line would show in `ps` and in Slurm's accounting.
token_file=${PREFLIGHT_TOKEN_FILE:-${HOME:-}/.config/preflight/token}
if [[ -z ${PREFLIGHT_TOKEN:-} && (-n ${PREFLIGHT_TOKEN_FILE:-} || -e $token_file) ]]; then
    PREFLIGHT_TOKEN=$(cat -- "$token_file") || echo "preflight: the run will not be stored" >&2
    export PREFLIGHT_TOKEN
fi

# A node that dies must not end the step: the others go on, and name it. And the limit on locked
# memory must be slurmd's, since cron's is too low for RDMA.
exec srun --export=ALL --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 \
    --propagate=NONE "${PREFLIGHT_COMMAND:-preflight}" fabric "$@"
