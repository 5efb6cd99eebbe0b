#!/usr/bin/env bash
# Starts a Ray cluster on the job's nodes, runs a driver on node 0, and ends with its status:
#
#     sshlaunch run -H hostfile --end-with-master examples/ray_job.sh python driver.py
#
# Ray takes the GPUs that the job has leased, from CUDA_VISIBLE_DEVICES. Never run `ray stop`: it
# kills all of your Ray processes on the node, those of other jobs too.
set -euo pipefail
[ $# -gt 0 ] || { echo "give the driver's command, as in: ray_job.sh python driver.py" >&2; exit 2; }

export RAY_ADDRESS=$MASTER_ADDR:$MASTER_PORT RAY_USAGE_STATS_ENABLED=0
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$SSHLAUNCH_JOB_SECRET # or anyone could run code as you
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # no node is left to take over a stopped one's work
folder=/tmp/ray-$SSHLAUNCH_JOB_ID-$SSHLAUNCH_RESTART_COUNT # the head gives this path to all nodes
mkdir -p -m 700 "$folder"
[ -O "$folder" ] || { echo "$folder belongs to another user" >&2; exit 1; }
trap 'kill $(jobs -p) 2>/dev/null && wait; rm -rf "$folder"' EXIT

# Port 0 takes any free port, so that jobs can share a node.
options=(--block --node-ip-address "$SSHLAUNCH_NODE_ADDR" --min-worker-port 0 --max-worker-port 0
    --dashboard-agent-listen-port 0 --disable-usage-stats)
if [ "$NODE_RANK" != 0 ]; then
    ray start --address "$RAY_ADDRESS" "${options[@]}" >/dev/null
    exit
fi

ray start --head --port "$MASTER_PORT" --temp-dir "$folder" --include-dashboard false \
    "${options[@]}" >/dev/null &
python - "$NNODES" <<'PYTHON'
import sys, time, ray

ray.init(logging_level="error", log_to_driver=False)
deadline = time.monotonic() + 300
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit("not all nodes have joined Ray within 5 minutes")
    time.sleep(0.2)
PYTHON
"$@"
