package datadir

import (
	"os"
	"strings"
)

// packagedTarget is there once the Debian package is. Its units run the node in [System].
const packagedTarget = "/lib/systemd/system/sandmesh.target"

// StartCommand is what to tell a user to type to start one service, or with "" the whole node.
// On a packaged node `sudo sandmesh run` would leave files that the units' user cannot open.
func (d Dir) StartCommand(service string) string {
	_, err := os.Stat(packagedTarget)
	return startCommand(d, err == nil, service)
}

func startCommand(d Dir, packaged bool, service string) string {
	switch {
	case d != System || !packaged:
		return strings.TrimSpace("sandmesh run " + service)
	case service == "":
		return "systemctl enable --now sandmesh.target"
	}
	return "systemctl start sandmesh-" + service
}
