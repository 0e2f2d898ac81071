package pipe

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// lastAck returns how long ago the peer last acknowledged anything, and whether bytes are being sent again for lack of that.
func lastAck(conn *net.TCPConn) (silence time.Duration, retransmitting bool, _ error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, false, err
	}
	var info *unix.TCPInfo
	closed := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) })
	if err := errors.Join(closed, err); err != nil {
		return 0, false, err
	}
	return time.Duration(info.Last_ack_recv) * time.Millisecond, info.Retransmits > 0, nil
}
