// Package wg makes the three kinds of WireGuard device look alike.
package wg

import (
	"fmt"
	"log/slog"
	"net/netip"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// tcpHeaders is what IPv6 and TCP take of a packet, without options.
const tcpHeaders = 40 + 20

// Config describes a device, without its peers.
type Config struct {
	Name       string
	PrivateKey wgtypes.Key
	Port       uint16
	MTU        int
	Addr       netip.Prefix // the node's address within the overlay network
	DialsSelf  bool         // the node connects to that address itself
	Log        *slog.Logger
}

// A Device is a running WireGuard device. It is safe for concurrent use.
type Device interface {
	Name() string
	Peers() ([]wgtypes.Peer, error)
	// SetPeers changes the peers named, and disturbs no other.
	SetPeers([]wgtypes.PeerConfig) error
	// SetPathMTU keeps TCP's packets within a size, which may be under the 1,280 bytes that IPv6
	// demands of a device. The device's own MTU lifts the limit.
	SetPathMTU(int) error
	// Done is closed if the device stops by itself. It is nil where only a failing call tells.
	Done() <-chan struct{}
	// Close lets go of the device. One that the kernel holds stays, with its address.
	Close() error
}

// logger passes on wireguard-go's errors. They are mostly about single packets to
// a peer that is down, which Status shows better.
func (c Config) logger() *device.Logger {
	return &device.Logger{
		Verbosef: device.DiscardLogf,
		Errorf:   func(format string, args ...any) { c.Log.Debug("wireguard: " + fmt.Sprintf(format, args...)) },
	}
}
