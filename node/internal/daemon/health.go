package daemon

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// maxEvidenceAge is how old a member's round trip or lag may be, and still be reported.
const maxEvidenceAge = 10 * time.Second

// ageOf returns the milliseconds since some evidence, or nil if there is none that is recent.
func ageOf(at time.Time) *int64 {
	if at.IsZero() || time.Since(at) > maxEvidenceAge {
		return nil
	}
	return new(time.Since(at).Milliseconds())
}

// portNames spells blocked ports as a firewall's rules do.
func (d *Daemon) portNames(blocked membership.Blocked) (names []string) {
	gossipPort, peerPort := d.mesh.Ports()
	if blocked.GossipUDP {
		names = append(names, fmt.Sprintf("%d/udp", gossipPort))
	}
	if blocked.GossipTCP {
		names = append(names, fmt.Sprintf("%d/tcp", gossipPort))
	}
	if blocked.Peer {
		names = append(names, fmt.Sprintf("%d/tcp", peerPort))
	}
	return names
}

// checkPorts is for the doctor, which cannot wait for the node's own next check.
func (d *Daemon) checkPorts(r *http.Request) ([]string, error) {
	return d.portNames(d.mesh.PortCheck.Check(r.Context())), nil
}

// withheldPause spaces the lists of withheld rows, each of which is sent whole.
const withheldPause = 100 * time.Millisecond

// signalWithheld tells edge and egress of the rows that are closed by writes which the catalog could not store.
func (d *Daemon) signalWithheld(ctx context.Context) {
	for ctx.Err() == nil {
		rows, more := d.store.Replica().Withheld()
		if len(rows) > 0 {
			d.hub.Withhold(rows)
			wait.Sleep(ctx, withheldPause)
		}
		select {
		case <-more:
		case <-ctx.Done():
		}
	}
}

// replicationWarnings says what keeps this node's catalog from being the mesh's.
func (d *Daemon) replicationWarnings(mesh gossip.Status, store catalog.Status) (warnings []string) {
	if mesh.Ready && !mesh.Removed && mesh.Problem != "" {
		warnings = append(warnings, mesh.Problem)
	}
	if ports := d.portNames(mesh.Blocked); len(ports) > 0 {
		warnings = append(warnings, fmt.Sprintf("other members cannot reach this node at %s on %s: open these ports, or mend `advertise` or the NAT",
			d.Settings.Advertise, strings.Join(ports, ", ")))
	}
	if withheld, _ := d.store.Replica().Withheld(); len(withheld) > 0 {
		warnings = append(warnings, fmt.Sprintf("%d rows are not served here, because changes that close them could not be stored", len(withheld)))
	}
	for _, aside := range store.SetAside {
		rows := aside.Rows
		if aside.More {
			rows = append(rows, "rows that are not listed")
		}
		warnings = append(warnings, fmt.Sprintf("only the restored catalog held %s, and the log has all their names: publish again what you want from %s, then delete that file",
			some(rows), aside.File))
	}
	return warnings
}
