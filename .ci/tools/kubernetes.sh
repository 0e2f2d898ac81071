#!/bin/sh
# Installs a Kubernetes API server, etcd and kubectl from conda-forge.
set -eu
dir="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/kubernetes"
set -- kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4.16

# The stamp is written last, so an install that was interrupted starts over.
[ "$(cat "$dir/stamp" 2>/dev/null)" = "$*" ] && exit 0
if ! command -v micromamba >/dev/null; then
  echo "$0: micromamba is not on the PATH, and the tests' Kubernetes API server comes from conda-forge: see docs/contributing.md" >&2
  exit 1
fi
rm -rf "$dir"
micromamba create -y -q -p "$dir" --override-channels -c conda-forge "$@"
echo "$*" >"$dir/stamp"
