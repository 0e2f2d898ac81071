#!/bin/sh
# Builds a program on agent-sandbox's Go client, and copies that project's CRDs, at the version that agent-sandbox/go.mod pins.
set -eu
dir="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/agent-sandbox"
mkdir -p "$dir"
dir=$(cd "$dir" && pwd)
cd "$(dirname "$0")/agent-sandbox"

stamp=$(cat go.mod main.go | cksum)
[ "$(cat "$dir/stamp" 2>/dev/null)" = "$stamp" ] && exit 0
# Kubernetes' API types compile much faster without optimization.
go build -buildvcs=false -gcflags='k8s.io/...=-N -l -dwarf=false' -ldflags='-s -w' -o "$dir/client" .
crds="$(go list -m -f '{{.Dir}}' sigs.k8s.io/agent-sandbox)/k8s/crds"
cat "$crds/agents.x-k8s.io_sandboxes.yaml" "$crds/extensions.agents.x-k8s.io_sandboxclaims.yaml" >"$dir/crds.yaml"
echo "$stamp" >"$dir/stamp"
