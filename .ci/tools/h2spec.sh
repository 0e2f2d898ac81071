#!/bin/sh
# Builds h2spec, the HTTP/2 conformance suite, at the versions that h2spec/go.mod pins.
set -eu
dir="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}"

[ -x "$dir/h2spec" ] && exit 0
mkdir -p "$dir"
go build -C "$(dirname "$0")/h2spec" -o "$dir/h2spec" github.com/summerwind/h2spec/cmd/h2spec
