package daemon

import (
	"cmp"
	"errors"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
)

// openStore opens the catalog. One that is lost or damaged gives way to an
// empty one, which is not ready until it has refilled from a peer.
func (d *Daemon) openStore() (err error) {
	path := d.Dir.Path(datadir.CatalogFile)
	info, err := os.Stat(path)
	// Gossip writes its key at the first contact, so without that this is the first run.
	if (errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0) && exists(d.Dir.Path(gossip.KeyFile)) {
		d.lostCatalog = "the catalog was lost and is refilled from the peers"
		d.Log.Warn(d.lostCatalog, "file", path)
	}
	d.store, err = catalog.Open(catalog.Config{
		Path: path, Self: d.Self, Now: d.Now, Log: d.Log, Metrics: d.Metrics, Volatile: d.Volatile, Proofs: d.Proofs,
		UsageRetention: usageRetention(d.Settings.Usage.Retention, d.Self.Roles),
	})
	if err != nil {
		return err
	}
	d.reader, d.lostCatalog = d.store.Reader(), cmp.Or(d.store.Status().Recovered, d.lostCatalog)
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// SeedsFile holds the peer ports that a node was told of when it joined.
const SeedsFile = "seeds.json"

const (
	seedsVersion = 1
	maxSeeds     = 8
)

// SaveSeeds tells a new node where to find the mesh.
func SaveSeeds(dir datadir.Dir, seeds []netip.AddrPort) error {
	return datadir.WriteJSON(dir.Path(SeedsFile), seedsVersion, seeds)
}

// loadSeeds does without a file that cannot be read: only a node that has never met a member needs it.
func loadSeeds(dir datadir.Dir, log *slog.Logger) (seeds []netip.AddrPort) {
	if err := datadir.ReadJSON(dir.Path(SeedsFile), seedsVersion, &seeds); err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warn("ignoring the file of seeds; set gossip.seeds if this node finds no member", "err", err)
		return nil
	}
	return seeds
}

// welcomeExtras gives a newcomer the CA for browsers, and a few live writers beside this node.
func (d *Daemon) welcomeExtras() (caPEM []byte, seeds []netip.AddrPort, err error) {
	members := d.mesh.Members.List()
	for _, i := range rand.Perm(len(members)) {
		if len(seeds) == maxSeeds {
			break
		}
		if !members[i].Live || members[i].Name == d.Self.Name {
			continue
		}
		if n, err := d.reader.Node(members[i].Name); err == nil && !n.ReadOnly && !n.OutboundOnly {
			seeds = append(seeds, netip.AddrPortFrom(n.Advertise, n.PeerPort))
		}
	}
	caPEM, _, err = certadmin.CAPEM(d.reader, d.Now())
	return caPEM, seeds, err
}
