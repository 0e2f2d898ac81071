package node

import (
	"fmt"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// OpenCertificates gives access to the certificates of the node in path. It reads them from
// the catalog file and writes them through the running node. The caller calls done at the end.
func OpenCertificates(path string) (certs certadmin.Certificates, done func(), err error) {
	dir := datadir.Dir(path)
	self, err := identity.Load(path)
	if err != nil {
		return certs, nil, err
	}
	reader := catalog.OpenReader(dir.Path(datadir.CatalogFile))
	if _, _, err := certadmin.CAPEM(reader, time.Now()); err != nil {
		reader.Close()
		return certs, nil, fmt.Errorf("this node has not synced yet; start it with `%s` (%w)", dir.StartCommand(""), err)
	}
	node := ipc.New(dir, new(network.System))
	return certadmin.Certificates{Self: self, Reader: reader, Node: node}, func() { node.Close(); reader.Close() }, nil
}
