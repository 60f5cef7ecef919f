#!/bin/sh
# Add the image's kernels to the cache in the volume. A host of another vector level compiles its own
# beside them, once.
set -eu
if [ "${1:-}" = serve ]; then
    mkdir -p "$TENSORSIFT_CACHE_DIR"
    cp -R /opt/kernels/. "$TENSORSIFT_CACHE_DIR"
fi
exec tensorsift "$@"
