package api

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

type row = catalog.SandboxRow

var sandboxSchema = schema[row]{
	"id":      func(r *row, v json.RawMessage) error { return sameKey(r.ID, v) },
	"project": func(r *row, v json.RawMessage) error { return text(&r.Project, v) },
	"worker":  func(r *row, v json.RawMessage) error { return text(&r.Worker, v) },
	"target":  func(r *row, v json.RawMessage) error { return text(&r.Target, v) },
	"state":   func(r *row, v json.RawMessage) error { return text(&r.State, v) },
	"generation": func(r *row, v json.RawMessage) error {
		if string(v) == "0" { // to the catalog, 0 means that none was named
			return errors.New("starts at 1; leave it out to keep the current one")
		}
		return integer(&r.Generation, v)
	},

	"ports": func(r *row, v json.RawMessage) error {
		return document(&r.Ports, v, '[', `an array such as [3000, {"port": 22, "protocol": "ssh"}]`)
	},
	"all_ports":    func(r *row, v json.RawMessage) error { return boolean(&r.AllPorts, v) },
	"access":       func(r *row, v json.RawMessage) error { return text(&r.Access, v) },
	"token_sha256": func(r *row, v json.RawMessage) error { return text(&r.TokenSHA256, v) },
	"token":        ignore[row], // hashToken has taken it out
	"ssh_keys":     func(r *row, v json.RawMessage) error { return texts(&r.SSHKeys, v) },
	"domain":       func(r *row, v json.RawMessage) error { return text(&r.Domain, v) },
	"app":          func(r *row, v json.RawMessage) error { return text(&r.App, v) },

	"idle_timeout":    func(r *row, v json.RawMessage) error { return decode(&r.IdleTimeout, v, "a whole number of seconds") },
	"wake":            func(r *row, v json.RawMessage) error { return boolean(&r.Wake, v) },
	"max_connections": func(r *row, v json.RawMessage) error { return integer(&r.MaxConnections, v) },
	"labels":          func(r *row, v json.RawMessage) error { return document(&r.Labels, v, '{', "an object") },

	"allow_from": func(r *row, v json.RawMessage) error {
		if string(v) == "null" { // to the catalog, none means that it stays
			v = json.RawMessage("[]")
		}
		return document(&r.AllowFrom, v, '[', `an array such as ["198.51.100.0/24"]`)
	},
	"rate_limit": func(r *row, v json.RawMessage) error { return integer(&r.RateLimit, v) },

	"egress":  func(r *row, v json.RawMessage) error { return document(&r.Egress, v, '{', wantPolicy) },
	"network": func(r *row, v json.RawMessage) error { return text(&r.Network, v) },
	"device":  func(r *row, v json.RawMessage) error { return text(&r.Device, v) },

	"life": ignore[row], "urls": ignore[row], "version": ignore[row], "activity": ignore[row], "pending": ignore[row], "unreachable": ignore[row],
}

const wantPolicy = `an object such as {"default": "deny", "allow": ["pypi.org"]}`

// hashToken replaces the field token by token_sha256.
func hashToken(fields object) error {
	value, ok := fields["token"]
	if !ok {
		return nil
	}
	delete(fields, "token")
	var token, hash, given string
	if err := text(&token, value); err != nil {
		return invalid("token", "%v", err)
	}
	if len(token) > maxToken || strings.ContainsFunc(token, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return invalid("token", "must be at most %d characters of ASCII, with no space or line end", maxToken)
	}
	if token != "" {
		hash = sha256Hex(token)
	}
	if v, ok := fields["token_sha256"]; ok && (text(&given, v) != nil || given != "" && given != hash) {
		return invalid("token", "does not match token_sha256: give only one of them")
	}
	fields["token_sha256"] = json.RawMessage(`"` + hash + `"`)
	return nil
}

func sha256Hex(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// A sandboxJSON is a [client.Sandbox] as the node sends it: every column is
// there, null if need be, and JSON columns pass through undecoded.
type sandboxJSON struct {
	ID             string            `json:"id"`
	Project        string            `json:"project"`
	Worker         *string           `json:"worker"`
	Target         *string           `json:"target"`
	State          string            `json:"state"`
	Generation     int64             `json:"generation"`
	Ports          json.RawMessage   `json:"ports"`
	AllPorts       bool              `json:"all_ports"`
	Access         string            `json:"access"`
	TokenSHA256    json.RawMessage   `json:"token_sha256,omitempty"` // left out for a key with scopes
	SSHKeys        []string          `json:"ssh_keys"`
	Domain         *string           `json:"domain"`
	App            *string           `json:"app"`
	IdleTimeout    int64             `json:"idle_timeout"`
	Wake           bool              `json:"wake"`
	MaxConnections int64             `json:"max_connections"`
	Labels         json.RawMessage   `json:"labels"`
	AllowFrom      json.RawMessage   `json:"allow_from"`
	RateLimit      int64             `json:"rate_limit"`
	Egress         json.RawMessage   `json:"egress"`
	Network        *string           `json:"network"`
	Device         *string           `json:"device"`
	Life           string            `json:"life"`
	URLs           map[uint16]string `json:"urls"`
	Version        string            `json:"version"`
	Activity       *client.Activity  `json:"activity,omitempty"`
	client.Spread
}

func renderSandbox(reader *catalog.Reader, r row) (*sandboxJSON, error) {
	routes, err := reader.Routes(r)
	if err != nil {
		return nil, fmt.Errorf("make the URLs of %s: %w", r.ID, err)
	}
	urls := make(map[uint16]string, len(routes))
	for _, route := range routes {
		urls[route.Port] = route.URL
	}
	hash, _ := json.Marshal(orNull(&r.TokenSHA256)) // a string always marshals
	return &sandboxJSON{
		ID: r.ID, Project: r.Project, Worker: orNull(&r.Worker), Target: orNull(&r.Target), State: r.State, Generation: r.Generation,
		Ports: withBooleans(cmp.Or(r.Ports, "[]")), AllPorts: r.AllPorts, Access: r.Access,
		TokenSHA256: hash, SSHKeys: orEmpty(r.SSHKeys), Domain: orNull(&r.Domain), App: orNull(&r.App),
		IdleTimeout: r.IdleTimeout, Wake: r.Wake, MaxConnections: r.MaxConnections, Labels: json.RawMessage(cmp.Or(r.Labels, "{}")),
		AllowFrom: json.RawMessage(r.AllowFrom), RateLimit: r.RateLimit, Life: r.Life, URLs: urls, Version: r.ETag,
		Egress: json.RawMessage(cmp.Or(r.Egress, "null")), Network: orNull(&r.Network), Device: orNull(&r.Device),
	}, nil
}

var zeroOrOne = regexp.MustCompile(`:[01][,}]`)

// withBooleans respells the port options that SQL wrote as 0 or 1.
func withBooleans(ports string) json.RawMessage {
	var entries []any
	if !zeroOrOne.MatchString(ports) || json.Unmarshal([]byte(ports), &entries) != nil {
		return json.RawMessage(ports)
	}
	for _, entry := range entries {
		options, _ := entry.(map[string]any)
		for _, name := range []string{"wake", "keeps_awake"} {
			if n, ok := options[name].(float64); ok {
				options[name] = n != 0
			}
		}
	}
	respelled, _ := json.Marshal(entries) // it was JSON
	return respelled
}

func orNull(s *string) *string {
	if *s == "" {
		return nil
	}
	return s
}

// RowJSON returns a sandbox as the API shows it, for a hook's stdin.
func (s *Server) RowJSON(id string) ([]byte, error) {
	answer, err := lookUpSandbox(s.reader, id)
	if err != nil {
		return nil, err
	}
	return json.Marshal(answer)
}

// lookUpSandbox returns a stored sandbox as the API shows it, with its activity.
func lookUpSandbox(reader *catalog.Reader, id string) (*sandboxJSON, error) {
	stored, err := reader.Row(id)
	if err != nil {
		return nil, err
	}
	return renderWithActivity(reader, stored)
}

func renderWithActivity(reader *catalog.Reader, r row) (*sandboxJSON, error) {
	answer, err := renderSandbox(reader, r)
	if err != nil {
		return nil, err
	}
	a, err := reader.Activity(r.ID)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) { // deleted since r was read
		return nil, fmt.Errorf("read the activity of %s: %w", r.ID, err)
	}
	answer.Activity = &client.Activity{
		BytesIn: a.BytesIn, BytesOut: a.BytesOut, EgressIn: a.EgressIn, EgressOut: a.EgressOut,
		LastActive: millis(a.LastActive), IdleSince: millis(a.IdleSince), WakeSince: millis(a.WakeSince),
	}
	return answer, nil
}

func millis(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}
