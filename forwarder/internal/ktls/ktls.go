// Package ktls hands a TLS 1.3 connection to the Linux kernel after its handshake,
// and then moves its bytes with splice(2), so that none of them enters this process.
package ktls

import "errors"

// ErrUnavailable means that the kernel has no TLS, or lacks a cipher.
var ErrUnavailable = errors.New("kernel TLS is not available")
