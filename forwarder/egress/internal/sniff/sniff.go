// Package sniff finds the name that a client asks for in the first bytes of a
// connection: the server name of a TLS ClientHello, or the Host of an HTTP request.
//
// The client may be hostile, and the server may read more leniently than the standards
// allow. So whatever two readers could take for different names is called malformed.
package sniff

// MaxOpening is the most that is read in search of a name.
const MaxOpening = 32 << 10

// A Protocol is what a connection opens with.
type Protocol int

// The protocols.
const (
	Other Protocol = iota
	TLS
	HTTP
)

// A State says what to do with the bytes so far.
type State int

const (
	// Incomplete bytes begin as TLS or HTTP does. None may be sent before the name is known.
	Incomplete State = iota
	// Undecided bytes could yet become a request with a method that nobody has heard of. They may be
	// sent, since a client of another protocol may be waiting for an answer, but keep looking.
	Undecided
	// Complete means that no later byte will change the result.
	Complete
)

// An Opening is what the first bytes say.
type Opening struct {
	State     State
	Protocol  Protocol
	Name      string // as it was sent, less a port; empty if there is none, or an address in its place
	Malformed bool
}

// Read looks at all that a client has sent so far. With last, no more will come, and the result is complete.
func Read(sent []byte, last bool) Opening {
	var o Opening
	switch {
	case len(sent) == 0:
	case sent[0] == recordHandshake || sent[0] == recordAlert:
		o = readTLS(sent)
	default:
		o = readHTTP(sent)
	}
	if o.State != Complete && (last || len(sent) >= MaxOpening) {
		return Opening{State: Complete, Protocol: o.Protocol, Malformed: o.Protocol != Other}
	}
	return o
}

var other = Opening{State: Complete}

func malformed(p Protocol) Opening { return Opening{State: Complete, Protocol: p, Malformed: true} }
