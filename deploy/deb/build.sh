#!/usr/bin/env bash
# Builds Debian packages into dist/, or into $OUT. $NFPM may name an installed nfpm.
#
#   deploy/deb/build.sh [amd64] [arm64]    default: both
set -euo pipefail
cd "$(dirname "$0")/../.."

declare -a nfpm=(go run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0)
[[ -z ${NFPM:-} ]] || nfpm=("$NFPM")
declare -a architectures=("$@")
((${#architectures[@]})) || architectures=(amd64 arm64)

# A later commit must sort higher, for apt to see an upgrade.
export VERSION="${VERSION:-0.$(TZ=UTC git log -1 --date=format-local:%Y%m%d%H%M%S --format=%cd+%h)}"
out=$(mkdir -p "${OUT:-dist}" && cd "${OUT:-dist}" && pwd)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cp -r deploy LICENSE "$stage"
mkdir "$stage/completion"
CGO_ENABLED=0 go build -o "$stage/native" ./cmd/sandmesh
for shell in bash zsh fish; do
  "$stage/native" completion "$shell" >"$stage/completion/$shell"
done

for arch in "${architectures[@]}"; do
  CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -buildvcs=true -o "$stage/bin/" ./cmd/sandmesh ./cmd/sandmesh-sim
  (cd "$stage" && ARCH=$arch "${nfpm[@]}" package --config deploy/deb/nfpm.yaml --packager deb --target "$out")
done
