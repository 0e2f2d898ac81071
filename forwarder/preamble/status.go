package preamble

import (
	"fmt"
	"io"
)

// A Status is the forwarder's answer, one byte on the wire. After any but [OK],
// no byte that the edge sent has reached the app, so the request may be tried again.
type Status uint8

// The values are part of the wire format. Zero is never sent.
const (
	OK               Status = 1  // the app accepted; its bytes follow
	Malformed        Status = 2  // the frame was garbled, oversize or cut short
	UnknownVersion   Status = 3  // the forwarder is older than the frame
	BadSignature     Status = 4  // not signed by this edge for this connection
	NotReady         Status = 5  // the forwarder cannot read its catalog, or has not synced yet
	Gone             Status = 6  // this life of the sandbox has ended
	Moved            Status = 7  // a newer placement runs elsewhere; wait for it and follow
	Paused           Status = 8  // a newer placement is paused
	Stale            Status = 9  // access has changed; check the caller against the newer row
	PortNotPublished Status = 10 // the row does not publish this port
	TargetNotAllowed Status = 11 // outside forwarder.networks, or one of the mesh's own ports
	TargetTaken      Status = 12 // another sandbox took the target later
	PortClosed       Status = 13 // the target refused the connection, or cannot be reached
	TargetTimeout    Status = 14 // the target did not answer
	Overloaded       Status = 15 // the worker is out of descriptors, ports or memory

	// Ready answers no preamble. It follows the forwarder's close_notify on a tunnel that asked
	// for [Route.Reuse] and has ended cleanly, and says that the next preamble may come.
	Ready Status = 16
)

var statusNames = [...]string{
	OK:               "ok",
	Malformed:        "malformed",
	UnknownVersion:   "unknown_version",
	BadSignature:     "bad_signature",
	NotReady:         "not_ready",
	Gone:             "gone",
	Moved:            "moved",
	Paused:           "paused",
	Stale:            "stale",
	PortNotPublished: "port_not_published",
	TargetNotAllowed: "target_not_allowed",
	TargetTaken:      "target_taken",
	PortClosed:       "port_closed",
	TargetTimeout:    "target_timeout",
	Overloaded:       "overloaded",
	Ready:            "ready",
}

func (s Status) String() string {
	if s == 0 || int(s) >= len(statusNames) {
		return fmt.Sprintf("status_%d", uint8(s))
	}
	return statusNames[s]
}

// ReadStatus takes the forwarder's answer from r, and not a byte more.
// A status that this build does not know is a refusal like any other.
func ReadStatus(r io.Reader) (Status, error) {
	var b [1]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return 0, fmt.Errorf("read the forwarder's status: %w", err)
	}
	return Status(b[0]), nil
}
