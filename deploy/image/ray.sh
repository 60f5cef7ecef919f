#!/bin/sh
# One node of a Ray cluster: `head`, `worker`, or `gateway` with the flags of `serve`.
# TENSORSIFT_RAY is the head's address. Shards run only where Ray counts CPUs, which is on the workers.
set -eu
role=$1
shift
start="ray start --disable-usage-stats --object-store-memory=${OBJECT_STORE_BYTES:-536870912}"
if [ "$role" = head ]; then
    exec $start --head --block --num-cpus=0 --include-dashboard=false --port="${TENSORSIFT_RAY##*:}" "$@"
elif [ "$role" = worker ]; then
    mkdir -p "$TENSORSIFT_CACHE_DIR"
    cp -R /opt/kernels/. "$TENSORSIFT_CACHE_DIR"
    exec $start --address="$TENSORSIFT_RAY" --block "$@"
fi
$start --address="$TENSORSIFT_RAY" --num-cpus=0 >&2
exec sh /opt/entrypoint.sh serve "$@"
