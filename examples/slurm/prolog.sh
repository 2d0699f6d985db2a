#!/bin/sh
# In slurm.conf: Prolog=/etc/slurm/prolog.sh
#
# Drains this node, with the finding as the reason, only for a certain fault of the node. Slurm drains on any other
# exit status than 0, so a preflight that is missing or broken must give 0 too.

export PATH=/usr/local/bin:/usr/bin:/bin  # Slurm sets none
unset CUDA_VISIBLE_DEVICES                # the job's share; the whole node is judged

report=$(timeout --kill-after 5 20 preflight check --fault node --offline --format nagios)
case "$?:$report" in
"2:PREFLIGHT CRITICAL - "*)
    reason=${report#* - }
    scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="preflight: ${reason%% |*}"
    exit 1
    ;;
esac
exit 0
