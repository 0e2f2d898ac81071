package backhaul

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// sessionLife is how long WireGuard uses the keys of one handshake. With keepalives
// a working path renews them before then.
const sessionLife = 3 * time.Minute

// Status is the state of the device, as the process that runs it sees it.
type Status struct {
	Ready  bool   `json:"ready"`
	Reason string `json:"reason,omitempty"` // why it is not ready
	Mode   Mode   `json:"mode"`             // the one in use, once Run has chosen
	Device string `json:"device,omitempty"`
	MTU    int    `json:"mtu,omitempty"`   // the largest packet in use, which the routes to all peers carry
	Peers  []Peer `json:"peers,omitempty"` // by name
}

// A Peer is the state of the WireGuard session with one node.
type Peer struct {
	Name          string         `json:"name"`
	Endpoint      netip.AddrPort `json:"endpoint"`
	LastHandshake time.Time      `json:"last_handshake,omitzero"` // zero if there has been none
	Received      int64          `json:"received"`                // bytes
}

// Connected reports whether the last handshake is recent enough for its keys to be in use.
func (p Peer) Connected(now time.Time) bool { return now.Sub(p.LastHandshake) < sessionLife }

// Status asks the device for its peers.
func (b *Backhaul) Status() Status {
	b.mu.Lock()
	status := Status{Ready: b.notReady == "", Reason: b.notReady, Mode: b.mode}
	device, known, mtu := b.device, b.peers, b.mtu
	b.mu.Unlock()
	if device == nil {
		return status
	}
	status.Device, status.MTU = device.Name(), mtu
	peers, err := device.Peers()
	if err != nil {
		status.Ready, status.Reason = false, "cannot read the device: "+err.Error()
	}
	for _, p := range peers {
		peer := Peer{
			Name:     cmp.Or(known[p.PublicKey].name, p.PublicKey.String()),
			Endpoint: endpointOf(p), Received: p.ReceiveBytes,
		}
		if p.LastHandshakeTime.Unix() > 0 {
			peer.LastHandshake = p.LastHandshakeTime
		}
		status.Peers = append(status.Peers, peer)
	}
	slices.SortFunc(status.Peers, func(a, b Peer) int { return cmp.Compare(a.Name, b.Name) })
	return status
}

var (
	infoMetric  = prometheus.NewDesc("sandmesh_backhaul_info", "The mode in use; always 1.", []string{"mode"}, nil)
	peersMetric = prometheus.NewDesc("sandmesh_backhaul_peers", "WireGuard peers, by whether they have a live session.", []string{"state"}, nil)
)

// A collector reads the device at each scrape.
type collector struct{ backhaul *Backhaul }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- infoMetric
	out <- peersMetric
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	status, connected := c.backhaul.Status(), 0
	for _, p := range status.Peers {
		if p.Connected(time.Now()) { // the device stamps handshakes with the host's clock
			connected++
		}
	}
	out <- prometheus.MustNewConstMetric(infoMetric, prometheus.GaugeValue, 1, string(status.Mode))
	out <- prometheus.MustNewConstMetric(peersMetric, prometheus.GaugeValue, float64(connected), "connected")
	out <- prometheus.MustNewConstMetric(peersMetric, prometheus.GaugeValue, float64(len(status.Peers)-connected), "silent")
}
