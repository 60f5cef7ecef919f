#!/bin/sh
# Before serving, copy the image's kernels into the cache in the volume. A host with another vector level
# compiles its own kernels into that cache, once.
set -eu
if [ "${1:-}" = serve ]; then
    mkdir -p "$TENSORSIFT_CACHE_DIR"
    cp -R /opt/kernels/. "$TENSORSIFT_CACHE_DIR"
fi
exec tensorsift "$@"
