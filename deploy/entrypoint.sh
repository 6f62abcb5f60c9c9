#!/bin/sh
# numba reads its cache only from a folder that it can write to, and the image's root may be read-only.
cp -R "$REWEIGH_COMPILED/." "$NUMBA_CACHE_DIR" || echo "Cannot write to $NUMBA_CACHE_DIR, so this start compiles." >&2
exec "$@"
