package dialect

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	// e2bDaemonPort is where E2B's daemon listens.
	e2bDaemonPort = 49983
	// maxEscapes is how many layers of percent-encoding are peeled off a path.
	// A path with more is refused.
	maxEscapes = 4
)

var (
	e2bTokens = &Tokens{Headers: []string{"E2b-Traffic-Access-Token", meshHeader}, Query: nativeTokens.Query}
	// The SDK shows the daemon's port nothing but the daemon's own token, so a link with that token lets it in.
	e2bDaemonTokens = &Tokens{Headers: e2bTokens.Headers, Kept: "X-Access-Token", Query: nativeTokens.Query}
)

type e2b struct{ native }

func (e2b) locate(label string, r *httpmsg.Request) (Address, bool) {
	shared := label == "sandbox" || label == noDomain
	if shared {
		// Read as a label, the headers can name nothing that a host could not.
		port := routingHeader(r, "E2b-Sandbox-Port")
		if _, ok := parsePort(port); !ok {
			return Address{}, false
		}
		label = port + "-" + routingHeader(r, "E2b-Sandbox-Id")
	}
	a, ok := portAndName(label)
	a.Name, _, _ = strings.Cut(a.Name, "-") // older SDKs append a client id
	a.Shared = shared
	return a, ok
}

func (e2b) Tokens(port uint16) *Tokens {
	if port == e2bDaemonPort {
		return e2bDaemonTokens
	}
	return e2bTokens
}

func (e2b) Port(p catalog.Port) gate.PortPolicy {
	if p.Port != e2bDaemonPort {
		return gate.PortPolicy{Port: p}
	}
	p.Host = ""
	return gate.PortPolicy{Port: p, HTTPOnly: true}
}

func (e2b) Blocks(port uint16, r *httpmsg.Request) bool {
	if port != e2bDaemonPort {
		return false
	}
	// After an upgrade to h2c the edge would see no more paths.
	for protocol := range r.Header.Values("Upgrade") {
		if !strings.EqualFold(protocol, "websocket") {
			return true
		}
	}
	return forOrchestrator(r.Path())
}

// OnlyLooks is true of the SDK's isRunning.
func (e2b) OnlyLooks(port uint16, r *httpmsg.Request) bool {
	return port == e2bDaemonPort && r.Path() == "/health"
}

// forOrchestrator reports whether any server might take the path for one of the
// daemon's management routes. The app gets the path as it was sent, so it is
// judged at every depth of decoding.
func forOrchestrator(escaped string) bool {
	for range maxEscapes {
		if isManagementRoute(escaped) || isManagementRoute(strings.ReplaceAll(escaped, `\`, "/")) {
			return true
		}
		decoded := unescapeLeniently(escaped)
		if decoded == escaped {
			return false
		}
		escaped = decoded
	}
	return true
}

// unescapeLeniently keeps a percent sign that starts no escape, so that it cannot hide the escapes around it.
func unescapeLeniently(s string) string {
	if !strings.Contains(s, "%") {
		return s
	}
	plain := make([]byte, 0, len(s))
	for i := 0; i < len(s); i++ {
		c := s[i]
		if c == '%' && i+2 < len(s) {
			if n, err := strconv.ParseUint(s[i+1:i+3], 16, 8); err == nil {
				c, i = byte(n), i+2
			}
		}
		plain = append(plain, c)
	}
	return string(plain)
}

// isManagementRoute reports whether a path passes through a management route on
// its way, since not every server resolves ".." before it routes. Some drop a
// segment's ";parameters" first and some do not, so both readings count.
func isManagementRoute(p string) bool {
	var depth, depthWithoutParameters int
	for segment := range strings.SplitSeq(p, "/") {
		name := segment
		if end := strings.IndexAny(segment, ";?#\x00 "); end >= 0 {
			name = segment[:end]
		}
		if (depth == 0 || depthWithoutParameters == 0) && isManagementName(name) {
			return true
		}
		depth, depthWithoutParameters = descend(depth, segment), descend(depthWithoutParameters, name)
	}
	return false
}

// descend returns how far below the root a path is after one more segment.
func descend(depth int, segment string) int {
	switch segment {
	case "", ".":
		return depth
	case "..":
		return max(0, depth-1)
	}
	return depth + 1
}

func isManagementName(name string) bool {
	switch strings.ToLower(name) {
	case "init", "upgrade", "freeze", "unfreeze", "fsfreeze", "fsthaw", "collapse":
		return true
	}
	return false
}

func (e2b) Refuse(f Failure) (int, []byte) {
	body := struct {
		SandboxID string `json:"sandboxId"`
		Message   string `json:"message"`
		Code      int    `json:"code"`
		Port      uint16 `json:"port,omitempty"`
	}{SandboxID: f.Sandbox, Message: f.Message, Code: e2bStatus(f)}
	if f.Code == "port_closed" {
		body.Port = f.Port
	}
	text, _ := json.Marshal(body) // strings and numbers always marshal
	return body.Code, text
}

func e2bStatus(f Failure) int {
	switch f.Code {
	case "unknown_sandbox", "paused":
		return http.StatusBadGateway
	case "token_required":
		return http.StatusForbidden
	}
	// To the SDK, 502 from the daemon's port means that the sandbox is gone.
	if f.Status == http.StatusBadGateway && f.Port == e2bDaemonPort {
		return http.StatusServiceUnavailable
	}
	return f.Status
}
