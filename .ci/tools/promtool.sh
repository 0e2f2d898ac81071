#!/usr/bin/env bash
# Unpacks promtool from Debian's prometheus package. Installing that would also start a server.
set -euo pipefail

readonly out="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/promtool"
[[ -x $out ]] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work" # apt downloads as its own user
cd "$work"

package=prometheus
apt-cache show "$package" >/dev/null 2>&1 || apt-get update -qq
if apt-cache show promtool 2>/dev/null | grep -q '^Package:'; then package=promtool; fi # its own since Debian 13
apt-get download -qq "$package"
dpkg -x ./*.deb root
install -D root/usr/bin/promtool "$out"
