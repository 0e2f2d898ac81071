package wg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
)

// A Netstack is a [Device] with its own TCP stack, all in this process.
type Netstack struct {
	engine *device.Device
	link   *stackLink
	socket net.PacketConn
}

// NewNetstack starts a device on a UDP socket, which it then owns, also if it fails.
func NewNetstack(c Config, socket net.PacketConn) (*Netstack, error) {
	link, err := newStackLink(c.Addr.Addr(), c.MTU)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	n := &Netstack{engine: device.NewDevice(link, newPacketBind(socket), c.logger()), link: link, socket: socket}
	err = n.engine.IpcSet(fmt.Sprintf("private_key=%x\n", c.PrivateKey[:]))
	if err == nil {
		err = n.engine.Up()
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// Port returns the UDP port.
func (n *Netstack) Port() uint16 { return addrPort(n.socket.LocalAddr()).Port() }

// Dial connects over the overlay.
func (n *Netstack) Dial(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	conn, err := gonet.DialContextTCP(ctx, n.link.stack, fullAddress(to), ipv6.ProtocolNumber)
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// Listen listens on the overlay.
func (n *Netstack) Listen(at netip.AddrPort) (net.Listener, error) {
	return listen(n.link.stack, at)
}

func fullAddress(at netip.AddrPort) tcpip.FullAddress {
	return tcpip.FullAddress{NIC: nic, Addr: tcpip.AddrFrom16(at.Addr().As16()), Port: at.Port()}
}

// Name implements [Device].
func (n *Netstack) Name() string { return "netstack" }

// Done implements [Device].
func (n *Netstack) Done() <-chan struct{} { return n.engine.Wait() }

// Close ends every connection.
func (n *Netstack) Close() error {
	n.engine.Close()
	if err := n.socket.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// SetPeers implements [Device].
func (n *Netstack) SetPeers(peers []wgtypes.PeerConfig) error {
	return n.engine.IpcSet(formatPeers(peers))
}

// SetPathMTU implements [Device], for the connections that begin after it.
func (n *Netstack) SetPathMTU(mtu int) error {
	n.link.maxSegment.Store(uint32(mtu - tcpHeaders))
	return nil
}

// Peers implements [Device].
func (n *Netstack) Peers() ([]wgtypes.Peer, error) {
	var text strings.Builder
	if err := n.engine.IpcGetOperation(&text); err != nil {
		return nil, err
	}
	return parsePeers(text.String())
}
