#!/bin/sh
# Installs the npm packages that the edge's tests use: the e2b and Daytona SDKs, Vite and Playwright.
set -eu
source="$(cd "$(dirname "$0")/../../edge/testdata/clients" && pwd)"
dir="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/clients"

cmp -s "$source/package-lock.json" "$dir/installed.json" && exit 0
mkdir -p "$dir"
cp "$source/package.json" "$source/package-lock.json" "$dir"
(cd "$dir" && npm ci --ignore-scripts --no-audit --no-fund)
cp "$source/package-lock.json" "$dir/installed.json"
