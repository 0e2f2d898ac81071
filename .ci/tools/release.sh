#!/usr/bin/env bash
# Prepares the tests against the last release, which themselves use no network:
# builds apidiff, and fetches the modules that the release was built with.
set -euo pipefail

readonly release=e0b7190
readonly out="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}"
[[ -x $out/apidiff ]] || GOBIN=$out go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git archive "$release" go.mod go.sum | tar -x -C "$scratch"
go mod download -C "$scratch"
