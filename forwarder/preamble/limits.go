package preamble

import "time"

// Times that both ends of a tunnel must agree on.
const (
	// MaxSpareAge is how long an edge may keep a handshaken connection before it
	// sends the preamble. The forwarder waits somewhat longer, then closes it.
	MaxSpareAge = 2 * time.Minute
	// MaxAnswerTime bounds how long a forwarder takes from a preamble to its status.
	MaxAnswerTime = 5 * time.Second
	// MoveGrace is how long a tunnel to a sandbox's old placement outlives the move.
	MoveGrace = 5 * time.Second
)
