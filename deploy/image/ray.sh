#!/bin/sh
# One node of a Ray cluster: `head`, `worker`, or `gateway` with the flags of `serve`.
# TENSORSIFT_RAY is the head's address. Shards run only where Ray counts CPUs, which is on the workers.
set -eu
role=$1
shift

# Ray needs the same token on every node. Unless one is given, the head creates it in a shared volume.
if [ -z "${RAY_AUTH_TOKEN:-}" ]; then
    token=$RAY_AUTH_TOKEN_PATH
    if [ "$role" = head ] && [ ! -s "$token" ]; then
        (umask 077 && python -c 'import secrets; print(secrets.token_hex(32), end="")' >"$token.new")
        mv "$token.new" "$token"
    fi
    until [ -s "$token" ]; do
        echo "waiting for the head's token in $token; share that folder, or set RAY_AUTH_TOKEN" >&2
        sleep 2
    done
fi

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
