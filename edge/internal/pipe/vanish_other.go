//go:build !linux

package pipe

import (
	"errors"
	"net"
	"time"
)

func lastAck(*net.TCPConn) (silence time.Duration, retransmitting bool, _ error) {
	return 0, false, errors.ErrUnsupported
}
