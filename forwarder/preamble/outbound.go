package preamble

import (
	"encoding/binary"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/sandmesh/sandmesh/catalog"
)

// An outbound tunnel runs the other way: a worker opens it to an edge, for a connection that one of
// its sandboxes has made. The worker sends one [Outbound], and the edge sends answers until one is
// not [Pending]. Both are frames of this form:
//
//	magic    4 bytes  "SMOB"
//	version  1 byte
//	length   2 bytes  big-endian, of the body; at most maxBody
//	body     msgpack map, whose unknown keys a reader skips
//
// Nothing is signed. Mutual TLS names the worker, and the edge takes its word only for rows that are placed on it.
const (
	outboundMagic   = "SMOB"
	outboundVersion = 1

	// maxMessage bounds an answer's message, so that its frame always fits.
	maxMessage = 512
)

// Times that both ends of an outbound tunnel must agree on.
const (
	// PendingEvery is how often an edge that has no answer yet says so.
	PendingEvery = time.Second
	// MaxEdgeSilence is how long a worker waits for the next answer before it tries another edge.
	MaxEdgeSilence = 3 * PendingEvery
)

// A Service is what a worker asks an edge to do with a connection.
type Service string

// The services. An edge answers any other with [Unavailable].
const (
	// Private carries it to a sandbox or an app in the caller's network.
	Private Service = "private"
	// Secret ends its TLS, and adds the caller's secrets to each request to one host.
	Secret Service = "secret"
)

// An Outbound is a worker's request for a tunnel. It names the version of the caller's row by which
// the worker has acted, so that an edge that is behind can wait, where it would refuse by an old one.
type Outbound struct {
	Service Service
	Name    string // an id or an app for Private, and a host name for Secret
	Port    uint16

	Sandbox   string // the caller
	Life      catalog.Stamp
	Placement catalog.Version
	Egress    catalog.Stamp // of its policy and network
}

type outboundBody struct {
	Service    string `codec:"service"`
	Name       string `codec:"name"`
	Port       uint16 `codec:"port"`
	Sandbox    string `codec:"id"`
	Life       []byte `codec:"life"`
	Generation uint64 `codec:"generation"`
	Placement  []byte `codec:"placement"`
	Egress     []byte `codec:"egress"`
}

// WriteOutbound sends a request in one write.
func WriteOutbound(w io.Writer, o Outbound) error {
	return writeOutboundFrame(w, &outboundBody{
		Service: string(o.Service), Name: o.Name, Port: o.Port, Sandbox: o.Sandbox, Life: packStamp(o.Life),
		Generation: o.Placement.Generation, Placement: packStamp(o.Placement.Stamp), Egress: packStamp(o.Egress),
	})
}

// ReadOutbound takes one request from r, and not a byte more.
func ReadOutbound(r io.Reader) (Outbound, error) {
	b, err := readOutboundFrame[outboundBody](r)
	if err != nil {
		return Outbound{}, err
	}
	if len(b.Life) != stampSize || len(b.Placement) != stampSize || len(b.Egress) != stampSize || b.Sandbox == "" || b.Name == "" || b.Port == 0 {
		return Outbound{}, fmt.Errorf("%w: a field is missing or has the wrong size", ErrMalformed)
	}
	return Outbound{
		Service: Service(b.Service), Name: b.Name, Port: b.Port, Sandbox: b.Sandbox, Life: unpackStamp(b.Life),
		Placement: catalog.Version{Generation: b.Generation, Stamp: unpackStamp(b.Placement)}, Egress: unpackStamp(b.Egress),
	}, nil
}

// An Outcome says what a worker is to do next. It takes one that it does not know for [Unavailable].
type Outcome uint8

// The outcomes.
const (
	// Opened means that all further bytes, both ways, are the sandbox's.
	Opened Outcome = iota + 1
	// Pending means that another answer follows, as when a paused sandbox is being woken.
	Pending
	// Refused means that every edge would say the same.
	Refused
	// Unavailable means that another edge may do better.
	Unavailable
)

// An Answer is an edge's word on an [Outbound]. A failure has one of the edge's error codes, and a message that is fit for the sandbox.
type Answer struct {
	Outcome Outcome `codec:"outcome"`
	Code    string  `codec:"code,omitempty"`
	Message string  `codec:"message,omitempty"`
}

// WriteAnswer sends an answer in one write. It shortens a long message.
func WriteAnswer(w io.Writer, a Answer) error {
	if len(a.Message) > maxMessage {
		a.Message = strings.ToValidUTF8(a.Message[:maxMessage], "")
	}
	return writeOutboundFrame(w, &a)
}

// ReadAnswer takes one answer from r, and not a byte more.
func ReadAnswer(r io.Reader) (Answer, error) { return readOutboundFrame[Answer](r) }

func writeOutboundFrame[T outboundBody | Answer](w io.Writer, body *T) error {
	var encoded []byte
	if err := codec.NewEncoderBytes(&encoded, msgpack).Encode(body); err != nil {
		return fmt.Errorf("encode preamble: %w", err)
	}
	if len(encoded) > maxBody {
		return ErrOversize
	}
	frame := binary.BigEndian.AppendUint16(append([]byte(outboundMagic), outboundVersion), uint16(len(encoded)))
	_, err := w.Write(append(frame, encoded...))
	return err
}

func readOutboundFrame[T outboundBody | Answer](r io.Reader) (body T, err error) {
	_, length, err := readHeader(r, outboundMagic, outboundVersion)
	if err != nil {
		return body, err
	}
	encoded := make([]byte, length)
	if _, err := io.ReadFull(r, encoded); err != nil {
		return body, fmt.Errorf("%w: %w", ErrCut, err)
	}
	if err := codec.NewDecoderBytes(encoded, msgpack).Decode(&body); err != nil {
		return body, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return body, nil
}
