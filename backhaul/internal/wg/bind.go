package wg

import (
	"net"
	"net/netip"
	"time"

	"golang.zx2c4.com/wireguard/conn"

	"github.com/sandmesh/sandmesh/internal/socket"
)

// socketBuffer is asked for in each direction. The kernel may grant less.
const socketBuffer = 4 << 20

// A packetBind runs wireguard-go over a socket that is open already. Its own would listen on every address.
type packetBind struct{ socket net.PacketConn }

func newPacketBind(socket net.PacketConn) packetBind {
	if udp, ok := socket.(*net.UDPConn); ok {
		_, _ = udp.SetReadBuffer(socketBuffer), udp.SetWriteBuffer(socketBuffer) // less only costs speed
	}
	return packetBind{socket}
}

// Open and Close only start and stop the receiver. wireguard-go calls Close before each Open.
func (b packetBind) Open(uint16) ([]conn.ReceiveFunc, uint16, error) {
	return []conn.ReceiveFunc{b.receive}, addrPort(b.socket.LocalAddr()).Port(), b.socket.SetReadDeadline(time.Time{})
}

func (b packetBind) Close() error { return b.socket.SetReadDeadline(time.Unix(1, 0)) }

func (b packetBind) receive(packets [][]byte, sizes []int, from []conn.Endpoint) (int, error) {
	n, addr, err := b.socket.ReadFrom(packets[0])
	if socket.IsTimeout(err) {
		return 0, net.ErrClosed
	} else if err != nil {
		return 0, err
	}
	sizes[0], from[0] = n, &conn.StdNetEndpoint{AddrPort: addrPort(addr)}
	return 1, nil
}

func (b packetBind) Send(packets [][]byte, to conn.Endpoint) error {
	endpoint, ok := to.(*conn.StdNetEndpoint)
	if !ok {
		return conn.ErrWrongEndpointType
	}
	addr := net.UDPAddrFromAddrPort(endpoint.AddrPort)
	for _, p := range packets {
		if _, err := b.socket.WriteTo(p, addr); err != nil {
			return err
		}
	}
	return nil
}

func (packetBind) ParseEndpoint(s string) (conn.Endpoint, error) {
	at, err := netip.ParseAddrPort(s)
	return &conn.StdNetEndpoint{AddrPort: at}, err
}

func (packetBind) SetMark(uint32) error { return nil }
func (packetBind) BatchSize() int       { return 1 }

func addrPort(addr net.Addr) netip.AddrPort {
	udp, _ := addr.(*net.UDPAddr) // a nil one gives the zero AddrPort
	at := udp.AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}
