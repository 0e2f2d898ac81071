package doctor

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// ReachPath is a route on the sockets of edge and egress. Only a service's own process may be able to dial the overlay.
const ReachPath = "/v1/doctor/reach"

const (
	maxAttempt  = 4 * time.Second // for one handshake
	maxReaching = 128             // workers at once
)

// A reach is how far an edge got towards one worker's forwarder.
type reach struct {
	Worker string        `json:"worker"`
	Err    string        `json:"err,omitempty"`
	Took   time.Duration `json:"took"`
	Stalls bool          `json:"stalls"` // small packets pass, and full ones do not
}

// ReachHandler serves [ReachPath]: it shakes hands with every worker's forwarder, and opens no tunnel.
func ReachHandler(self *identity.Self, reader *catalog.Reader, b *backhaul.Backhaul, mtu int) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		workers, _ := reader.Nodes() // the edge's status names an unreadable catalog
		workers = slices.DeleteFunc(workers, func(n catalog.Node) bool { return !n.Roles.Has(identity.Worker) })
		reaches := make([]reach, len(workers))
		var group errgroup.Group
		group.SetLimit(maxReaching)
		for i, worker := range workers {
			shake := func(padding int) error {
				return shakeHands(r.Context(), func(ctx context.Context) (net.Conn, error) { return b.Dial(ctx, worker) }, self.PinnedTLS(worker.Key), padding)
			}
			group.Go(func() error {
				start, err := time.Now(), shake(0)
				reaches[i] = (reach{Worker: worker.Name, Took: time.Since(start)})
				if err != nil {
					reaches[i].Err = err.Error()
				} else {
					reaches[i].Stalls = errors.Is(shake(min(2*max(mtu, ethernetMTU), maxPadding)), context.DeadlineExceeded)
				}
				return nil
			})
		}
		_ = group.Wait()                       // none fails
		_ = json.NewEncoder(w).Encode(reaches) // the asker has gone
	})
}

const (
	ethernetMTU = 1500
	maxPadding  = 32 << 10
)

// shakeHands pads its first message, with names of protocols, so that it fills whole packets.
func shakeHands(ctx context.Context, dial func(context.Context) (net.Conn, error), config *tls.Config, padding int) error {
	ctx, cancel := context.WithTimeout(ctx, maxAttempt)
	defer cancel()
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	const longestName = 255
	config.NextProtos = slices.Repeat([]string{strings.Repeat("x", longestName)}, padding/longestName)
	secured := tls.Client(conn, config)
	defer secured.Close()
	return secured.HandshakeContext(ctx)
}

func (e *exam) checkBackhaul(ctx context.Context) {
	var reaches []reach
	if s, _ := e.service(ipc.Edge); running(s) {
		ctx, cancel := context.WithTimeout(ctx, maxAsk)
		defer cancel()
		if err := e.Ask(ctx, ipc.Edge, http.MethodGet, ReachPath, nil, &reaches); err != nil {
			e.note(fail("backhaul", "the edge could not try its workers: "+err.Error(), "read the edge's log, and reload it if it is an older build"))
		}
	}
	var device backhaul.Status
	if s, _ := e.service(ipc.Backhaul); running(s) {
		var err error
		if device, err = e.Device(ctx); err != nil {
			e.note(fail("backhaul", "cannot read the device: "+err.Error(), "read the backhaul's log, and restart it if it is an older build"))
		}
	}
	e.noteEach(judgeBackhaul(device.Peers, reaches, e.Now))
	e.note(judgeMTU(device.MTU, reaches)...)
}

func judgeBackhaul(peers []backhaul.Peer, reaches []reach, now time.Time) (findings []Finding) {
	const check = "backhaul"
	tried := map[string]reach{}
	for _, r := range reaches {
		tried[r.Worker] = r
	}
	for _, peer := range peers {
		r, wasTried := tried[peer.Name]
		switch {
		case wasTried && (r.Err == "" || peer.Connected(now)):
			continue
		case peer.Connected(now):
			findings = append(findings, ok(check, "%s shook hands %s ago", peer.Name, max(now.Sub(peer.LastHandshake), 0).Round(time.Second)))
		case !peer.Endpoint.IsValid():
			findings = append(findings, fail(check, peer.Name+" is outbound-only, and has opened no WireGuard session to this node",
				"let it send UDP to this node's backhaul.port, and check that its backhaul runs"))
		default:
			findings = append(findings, fail(check, fmt.Sprintf("no WireGuard handshake with %s at %s", peer.Name, peer.Endpoint),
				fmt.Sprintf("open UDP port %d to it and backhaul.port from it, and check that its backhaul runs", peer.Endpoint.Port())))
		}
		delete(tried, peer.Name)
	}
	for _, r := range reaches {
		if _, untold := tried[r.Worker]; untold && r.Err == "" {
			findings = append(findings, ok(check, "the forwarder of %s shakes hands in %s", r.Worker, r.Took.Round(100*time.Microsecond)))
		} else if untold {
			findings = append(findings, fail(check, fmt.Sprintf("the forwarder of %s does not answer: %s", r.Worker, r.Err),
				"run `sandmesh doctor` there, and let backhaul.port and forwarder.port through its firewall"))
		}
	}
	return findings
}

// judgeMTU takes the MTU that the backhaul has fitted to this host's routes, or 0 without a device.
func judgeMTU(mtu int, reaches []reach) []Finding {
	const check = "path MTU"
	var stalled []string
	passed := 0
	for _, r := range reaches {
		if r.Stalls {
			stalled = append(stalled, r.Worker)
		} else if r.Err == "" {
			passed++
		}
	}
	switch {
	case len(stalled) > 0:
		return []Finding{fail(check, "small packets reach "+strings.Join(stalled, ", ")+", but full ones are lost",
			"set backhaul.mtu on all nodes to 80 below the path's MTU (1280 is the least), or let ICMP and fragments through")}
	case passed > 0:
		return []Finding{ok(check, "full packets reach each of the %d workers that answer", passed)}
	case mtu > 0:
		return []Finding{ok(check, "packets of %d bytes are used inside WireGuard, which the routes to all peers carry", mtu)}
	}
	return nil
}
