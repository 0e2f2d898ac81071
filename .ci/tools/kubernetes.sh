#!/bin/sh
# Installs a Kubernetes API server, etcd and kubectl from conda-forge.
set -eu
dir="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/kubernetes"

[ -x "$dir/bin/kube-apiserver" ] && exit 0
micromamba create -y -q -p "$dir" -c conda-forge kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4.16
