package dialect

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// The ports of Daytona's own services inside a sandbox.
const (
	daytonaTerminalPort  = 22222
	daytonaToolboxPort   = 2280
	daytonaRecordingPort = 33333
)

// daytonaToolboxPath, followed by an id, leads from the bare domain to the toolbox's port.
const daytonaToolboxPath = "/toolbox/"

var daytonaTokens = &Tokens{
	Headers:  []string{"X-Daytona-Preview-Token", meshHeader},
	Bearer:   true,
	Query:    []QueryToken{{Name: "DAYTONA_SANDBOX_AUTH_KEY", CookieAge: time.Hour}, {Name: meshQuery}},
	LinkStay: time.Hour,
}

type daytona struct{ native }

func (daytona) locate(label string, r *httpmsg.Request) (Address, bool) {
	if label != "" {
		return portAndName(label)
	}
	// The target is cut as text, so that the rest reaches the app byte for byte.
	rest, ok := strings.CutPrefix(r.Target, daytonaToolboxPath)
	if !ok {
		return Address{}, false
	}
	id, target := rest, ""
	if end := strings.IndexAny(rest, "/?"); end >= 0 {
		id, target = rest[:end], rest[end:]
	}
	if !strings.HasPrefix(target, "/") {
		target = "/" + target
	}
	id = strings.ToLower(id)
	return Address{Name: id, Port: daytonaToolboxPort, Target: target, Prefix: daytonaToolboxPath + id, Shared: true}, isName(id)
}

func (daytona) Tokens(uint16) *Tokens { return daytonaTokens }

func (daytona) Port(p catalog.Port) gate.PortPolicy {
	p.Host = cmp.Or(p.Host, "localhost:{port}")
	switch p.Port {
	case daytonaTerminalPort, daytonaToolboxPort, daytonaRecordingPort:
		p.Public = false
		return gate.PortPolicy{Port: p, NoLinks: true}
	}
	return gate.PortPolicy{Port: p}
}

func (daytona) CORS(r *httpmsg.Request) CORS {
	if strings.EqualFold(r.Header.Get("X-Daytona-Disable-Cors"), "true") {
		return CORSNever
	}
	return CORSAlways
}

func (daytona) Refuse(f Failure) (int, []byte) {
	switch f.Code {
	case "paused":
		f.Status = http.StatusBadRequest
	case "token_invalid", "link_expired":
		f.Status = http.StatusUnauthorized
	}
	text, _ := json.Marshal(struct { // strings and numbers always marshal
		StatusCode int    `json:"statusCode"`
		Message    string `json:"message"`
		Code       string `json:"code"`
		Timestamp  string `json:"timestamp"`
		Path       string `json:"path"`
		Method     string `json:"method"`
	}{f.Status, f.Message, strings.ToUpper(f.Code), f.Time.UTC().Format(time.RFC3339), f.Path, f.Method})
	return f.Status, text
}
