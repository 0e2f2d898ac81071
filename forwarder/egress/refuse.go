package egress

import (
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/egress/internal/sniff"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// Why a connection or a query got nothing. These are the log's errors and the metrics' outcomes, along with an edge's own codes.
const (
	codeRefused     = "egress_refused"
	codeRevoked     = "egress_revoked" // it was open when its policy changed
	codeNoRow       = "no_row"
	codeOverloaded  = "overloaded"
	codeUnreachable = "unreachable"
	codeNoEdge      = "no_edge"
)

const (
	// A refusal gets tellTimeout to be read. Meanwhile up to maxDiscard of the
	// request is taken, since closing with bytes unread would reset the connection.
	tellTimeout = time.Second
	maxDiscard  = 1 << 20
)

// A failure is why a connection was not served to its end. Its message is fit for the sandbox.
type failure struct {
	code, message string
	rule          string
}

func refusedBy(v policy.Verdict) *failure {
	return &failure{code: codeRefused, message: v.String(), rule: v.Rule}
}

var (
	noRow              = &failure{code: codeNoRow, message: "the sandbox no longer runs at this address, or the service has stopped"}
	leftNetwork        = &failure{code: codeRevoked, message: "the sandbox has left the network"}
	unknownPrivateName = &failure{code: codeRefused, message: "refused: no sandbox or app in this sandbox's network has that address"}
	staleDummy         = &failure{code: codeRefused, message: "refused: the name was looked up before it was allowed; look it up again"}
	lateSecret         = &failure{code: codeRefused, message: "refused: the host has a secret, and was named too late to go by way of an edge; connect again"}
)

// byPolicy tells a refusal from a failure to get through.
func (f *failure) byPolicy() bool {
	return f.code == codeRefused || f.code == codeRevoked || f.code == codeNoRow
}

// refuse ends a connection that was never relayed.
func (c *conn) refuse(f *failure) {
	if _, first := c.end(f); first {
		c.opening.await(c.client, briefOpeningWait)
		c.tell(f)
	}
}

// tell closes the client's side, with the reason if its protocol has a way to say one.
func (c *conn) tell(f *failure) {
	answer := answerIn(c.opening.Protocol, f)
	if answer == nil || c.in.Load() > 0 {
		c.client.Abort()
		return
	}
	defer c.client.Close()
	_ = c.client.SetDeadline(time.Now().Add(tellTimeout)) // fails only once closed, and so does the write
	if _, err := c.client.Conn.Write(answer); err == nil && c.client.CloseWrite() == nil {
		_, _ = io.CopyN(io.Discard, c.client, maxDiscard)
	}
}

func answerIn(protocol sniff.Protocol, f *failure) []byte {
	const accessDenied, internalError = 49, 80
	status, alert := http.StatusForbidden, byte(accessDenied)
	if !f.byPolicy() {
		status, alert = http.StatusBadGateway, internalError
	}
	switch {
	case f.code == codeUnreachable: // the client should see what it would have without a proxy
	case protocol == sniff.TLS:
		return []byte{21, 3, 3, 0, 2, 2, alert} // a fatal alert
	case protocol == sniff.HTTP:
		body := "sandmesh: " + f.message + "\n"
		return fmt.Appendf(nil, "HTTP/1.1 %d %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"+
			"X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n%s", status, http.StatusText(status), len(body), body)
	}
	return nil
}
