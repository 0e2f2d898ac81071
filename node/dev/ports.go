package dev

import (
	"encoding/json"
	"maps"
	"net"
	"os"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
)

const (
	// anyPort is the setting that leaves the choice of a port to the system.
	anyPort = "127.0.0.1:0"
	// addressesFile, in a node's directory, has the addresses that its listeners got at the last start, by key.
	addressesFile = "dev-addresses.json"
)

// lastAddresses returns an environment that gives the dashboard and the plain HTTP listener the ports
// that they last had, so that open tabs and bookmarks outlast a restart. A port that the user has
// set, or that another program has taken since, is left out.
func (r *run) lastAddresses(m member) (environ []string) {
	var last map[string]string
	text, _ := os.ReadFile(r.root.Path(m.name, addressesFile)) // there is none at the first start
	settings, err := config.Load(r.root.Path(m.name, datadir.ConfigFile), r.Environ)
	if err != nil || json.Unmarshal(text, &last) != nil {
		return nil
	}
	for key, setting := range map[string]string{"admin.listen": settings.Admin.Listen, "edge.http": settings.Edge.HTTP} {
		if host, _, _ := net.SplitHostPort(last[key]); setting != anyPort || host != "127.0.0.1" {
			continue
		}
		if ln, err := net.Listen("tcp", last[key]); err == nil {
			ln.Close()
			environ = append(environ, config.EnvName(key)+"="+last[key])
		}
	}
	return environ
}

func (r *run) saveAddresses(m member, services map[string]client.Service) error {
	addresses := map[string]string{}
	for _, s := range services {
		maps.Copy(addresses, s.Listeners)
	}
	text, _ := json.Marshal(addresses) // strings always encode
	return durable.WriteFile(r.root.Path(m.name, addressesFile), text, 0o600)
}
