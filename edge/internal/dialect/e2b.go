package dialect

import (
	"encoding/json"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

const (
	// e2bDaemonPort is where E2B's daemon listens. It checks X-Access-Token itself.
	e2bDaemonPort = 49983
	// maxEscapes is how many layers of percent-encoding are peeled off a path.
	// A path with more is refused.
	maxEscapes = 4
)

var e2bTokens = &Tokens{Headers: []string{"E2b-Traffic-Access-Token", meshHeader}, Query: nativeTokens.Query}

type e2b struct{ native }

func (e2b) locate(label string, r *http.Request) (Address, bool) {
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

func (e2b) Tokens() *Tokens { return e2bTokens }

func (e2b) Port(p catalog.Port) Port {
	if p.Port != e2bDaemonPort {
		return Port{Port: p}
	}
	p.Public, p.Host = true, ""
	return Port{Port: p, HTTPOnly: true}
}

func (e2b) Blocks(port uint16, r *http.Request) bool {
	if port != e2bDaemonPort {
		return false
	}
	// After an upgrade to h2c the edge would see no more paths.
	for _, protocol := range r.Header["Upgrade"] {
		if !strings.EqualFold(protocol, "websocket") {
			return true
		}
	}
	return r.URL.Opaque != "" || forOrchestrator(r.URL.EscapedPath())
}

// forOrchestrator reports whether any server might take the path for one of the
// daemon's management routes. The app gets the path as it was sent, so it is
// judged at every depth of decoding.
func forOrchestrator(escaped string) bool {
	for range maxEscapes {
		if isManagementRoute(escaped) || isManagementRoute(strings.ReplaceAll(escaped, `\`, "/")) {
			return true
		}
		decoded, err := url.PathUnescape(escaped)
		if err != nil || decoded == escaped {
			return false
		}
		escaped = decoded
	}
	return true
}

func isManagementRoute(p string) bool {
	first := strings.TrimPrefix(path.Clean("/"+p), "/")
	if end := strings.IndexAny(first, "/;?#\x00 "); end >= 0 {
		first = first[:end]
	}
	switch strings.ToLower(first) {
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
	case "port_closed", "app_failed":
		// To the SDK, 502 from the daemon's port means that the sandbox is gone.
		if f.Port == e2bDaemonPort {
			return http.StatusServiceUnavailable
		}
	}
	return f.Status
}
