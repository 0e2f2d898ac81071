package backhaul

import (
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// An edge cannot open the way to an outbound-only worker. The worker must do that, and must notice by itself
// when the way has closed: the NAT has forgotten it, or the edge has restarted and lost the session.
//
// WireGuard alone would not notice. A keepalive gets no answer, and only unanswered data starts a
// handshake. So the edge sends a keepalive whenever it has been quiet for a second, which makes its
// silence mean something. A packet in either direction puts off a keepalive, so only the side with the
// shorter interval sends them: the worker's own goes out only once the edge's have stopped. It makes a
// new mapping, which the edge follows. If the silence lasts, the worker shakes hands afresh.
const (
	keepaliveToOutbound   = time.Second
	keepaliveFromOutbound = 2 * time.Second
	// maxEdgeSilence is how long the worker waits before that handshake, and handshakePause
	// before each further one. WireGuard itself would try again only after 5 s.
	maxEdgeSilence = 3 * time.Second
	handshakePause = 2 * time.Second
	// refreshEvery is how often the worker sends a keepalive all the same. Many NATs keep a mapping only for what goes out.
	refreshEvery = 10 * time.Second
	monitorEvery = 500 * time.Millisecond
)

// An edgeMonitor is an outbound-only worker's record of the traffic from each edge.
type edgeMonitor struct {
	edges     map[wgtypes.Key]edgeTraffic
	refreshed time.Time
}

type edgeTraffic struct {
	received int64     // bytes, by the device's count
	due      time.Time // for more of them
}

// plan returns the changes that keep the way open to each edge.
// A peer that is removed and added again shakes hands at once. Its TCP connections go on.
func (m *edgeMonitor) plan(want peerSet, have []wgtypes.Peer, now time.Time) (changes []wgtypes.PeerConfig) {
	refresh := now.Sub(m.refreshed) >= refreshEvery
	if refresh {
		m.refreshed = now
	}
	edges := make(map[wgtypes.Key]edgeTraffic, len(have))
	for _, p := range have {
		key := p.PublicKey
		edge, wanted := want[key]
		if !wanted || edge.rivals != nil {
			continue
		}
		traffic, known := m.edges[key]
		switch {
		case p.ReceiveBytes != traffic.received:
			traffic = edgeTraffic{p.ReceiveBytes, now.Add(maxEdgeSilence)}
		case !known:
			traffic = edgeTraffic{0, now.Add(handshakePause)}
		case !now.Before(traffic.due):
			afresh, _ := plan(peerSet{key: edge}, nil, nil, false, true)
			changes = append(append(changes, wgtypes.PeerConfig{PublicKey: key, Remove: true}), afresh...)
			edges[key] = edgeTraffic{0, now.Add(handshakePause)}
			continue
		}
		edges[key] = traffic
		if refresh { // switching keepalives on sends one
			changes = append(changes,
				wgtypes.PeerConfig{PublicKey: key, PersistentKeepaliveInterval: new(time.Duration(0))},
				wgtypes.PeerConfig{PublicKey: key, PersistentKeepaliveInterval: new(edge.keepalive)})
		}
	}
	m.edges = edges
	return changes
}
