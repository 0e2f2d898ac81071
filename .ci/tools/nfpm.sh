#!/usr/bin/env bash
# Builds nfpm, so that the test of the Debian package needs no network.
set -euo pipefail

readonly out="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/nfpm"
[[ -x $out/nfpm ]] || GOBIN=$out go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
