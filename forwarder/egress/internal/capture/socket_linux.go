package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// dnsBuffer holds the bursts of queries that the tables admit from several sandboxes at once.
const dnsBuffer = 8 << 20

// Destination returns the address that a redirected connection was sent to.
func Destination(conn net.Conn) (netip.AddrPort, error) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return netip.AddrPort{}, errors.New("not a kernel's TCP connection")
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	is4 := tcp.RemoteAddr().(*net.TCPAddr).IP.To4() != nil
	level := uintptr(unix.SOL_IPV6)
	if is4 {
		level = unix.SOL_IP
	}
	var (
		sockaddr [unix.SizeofSockaddrInet6]byte
		errno    syscall.Errno
	)
	err = raw.Control(func(fd uintptr) {
		size := uint32(len(sockaddr))
		// IPv6's option, IP6T_SO_ORIGINAL_DST, has the same number.
		_, _, errno = syscall.RawSyscall6(unix.SYS_GETSOCKOPT, fd, level, unix.SO_ORIGINAL_DST, uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0)
	})
	if err != nil {
		return netip.AddrPort{}, err
	}
	if errno != 0 {
		return netip.AddrPort{}, fmt.Errorf("find the original destination: %w", errno)
	}
	port := binary.BigEndian.Uint16(sockaddr[2:])
	if is4 {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:8])), port), nil
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(sockaddr[8:24])), port), nil
}

// PrepareDNS has a socket tell at which of the host's addresses each query arrived. The
// kernel undoes a redirect only for a reply from that very address, so send the control message back with it.
func PrepareDNS(conn *net.UDPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var errInfo error
	err = raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, dnsBuffer) // refused in a user namespace, where the default must do
		if errInfo = unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1); errInfo != nil {
			errInfo = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_PKTINFO, 1) // the kernel has no IPv6
		}
	})
	return errors.Join(err, errInfo)
}
