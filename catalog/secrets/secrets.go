// Package secrets is the format of the values that an edge adds to a sandbox's requests.
//
// Each is a record, keyed by its project and name. All its fields are sealed together under the
// vault's key and bound to the record's key, so whoever lacks the value can neither point a secret
// at another host nor pass it to another project. A copy of all but the value stands beside that in
// the clear, from which workers learn which hosts go by way of an edge. Edges trust only what is sealed.
package secrets

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/textproto"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// Port is the only one on which secrets are added.
const Port = 443

// The limits of one secret.
const (
	MaxValue  = 8 << 10
	maxHosts  = 32
	maxHeader = 128 // also of the prefix
)

const format = 1

// A Secret is a header that the edges set on requests to some hosts.
type Secret struct {
	Project string   `json:"-"`
	Name    string   `json:"-"`
	Hosts   []string `json:"hosts"` // names, each of which may begin with "*."
	Header  string   `json:"header"`
	Prefix  string   `json:"prefix,omitempty"` // comes before the value
	Value   string   `json:"value,omitempty"`  // only from [Open]
}

// String names the secret, so that printing one cannot show its value.
func (s Secret) String() string { return catalog.SecretKey(s.Project, s.Name) }

// Covers reports whether the secret is for a host.
func (s Secret) Covers(host string) bool {
	name, ok := policy.Name(host)
	return ok && slices.ContainsFunc(s.Hosts, func(pattern string) bool {
		base, wildcard := strings.CutPrefix(pattern, "*.")
		return policy.Rule{Name: base, Wildcard: wildcard}.HasName(name)
	})
}

// envelope is a record's value.
type envelope struct {
	Format int    `json:"format"`
	Public Secret `json:"public"`
	Sealed []byte `json:"sealed"` // the whole Secret, in JSON
}

// framing lists the headers that say where a request goes or ends.
var framing = []string{"Connection", "Content-Length", "Expect", "Host", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}

// checked returns the secret in its one spelling. No error repeats the value.
func (s Secret) checked() (Secret, error) {
	invalid := func(field, format string, args ...any) (Secret, error) {
		return Secret{}, &catalog.FieldError{Field: field, Reason: fmt.Sprintf(format, args...)}
	}
	unprintable := func(c rune) bool { return c < ' ' || c > '~' }
	if err := policy.CheckSecretName(s.Name); err != nil {
		return invalid("name", "%v", err)
	}
	switch {
	case len(s.Hosts) == 0 || len(s.Hosts) > maxHosts:
		return invalid("hosts", "must list 1 to %d names, such as api.openai.com", maxHosts)
	case len(s.Header) > maxHeader || !httpguts.ValidHeaderFieldName(s.Header):
		return invalid("header", "must be the name of a header, such as Authorization, with no colon")
	case slices.Contains(framing, textproto.CanonicalMIMEHeaderKey(s.Header)):
		return invalid("header", "%s says where a request goes or ends, and cannot hold a secret", s.Header)
	case len(s.Prefix) > maxHeader || strings.ContainsFunc(s.Prefix, unprintable) || strings.HasPrefix(s.Prefix, " "):
		return invalid("prefix", "must be at most %d characters of ASCII, on one line and with no space first", maxHeader)
	case s.Value == "":
		return invalid("value", "is required in every write")
	case len(s.Value) > MaxValue || strings.ContainsFunc(s.Value, unprintable) || strings.TrimSpace(s.Value) != s.Value:
		return invalid("value", "must be at most %d characters of ASCII, on one line and with no space around them", MaxValue)
	}
	s.Hosts = slices.Clone(s.Hosts)
	for i, host := range s.Hosts {
		rule, err := policy.ParseHost(host)
		if err != nil {
			return invalid("hosts", "entry %d %v", i+1, err)
		}
		s.Hosts[i] = rule.Name
		if rule.Wildcard {
			s.Hosts[i] = "*." + rule.Name
		}
		if _, private := policy.PrivateName(rule.Name); private || rule.Name == "internal" {
			return invalid("hosts", "entry %d is a private name, and secrets go only to the public internet", i+1)
		}
	}
	return s, nil
}

// binding is what a secret is sealed to.
func binding(key string) string { return string(catalog.EgressSecretRecord) + "/" + key }

// Seal checks a secret, and returns the value of its record for [catalog.Tx.PutSecret].
func Seal(ring *vault.Keyring, s Secret) ([]byte, error) {
	s, err := s.checked()
	if err != nil {
		return nil, err
	}
	var whole bytes.Buffer
	enc := json.NewEncoder(&whole)
	enc.SetEscapeHTML(false) // six bytes for each < would take a value within its limit past that of a record
	if err := enc.Encode(s); err != nil {
		return nil, err
	}
	e := envelope{Format: format, Public: s}
	e.Public.Value = ""
	if e.Sealed, err = ring.Seal(binding(s.String()), whole.Bytes()); err != nil {
		return nil, err
	}
	return json.Marshal(e)
}

func decode(r catalog.Record) (e envelope, err error) {
	err = json.Unmarshal(r.Value, &e) // fills Format even if a newer Public does not fit
	e.Public.Project, e.Public.Name, _ = strings.Cut(r.Key, "/")
	if err != nil || e.Format != format {
		return e, fmt.Errorf("the secret %s has format %d and this build reads %d: upgrade sandmesh, or set it again", r.Key, e.Format, format)
	}
	return e, nil
}

// A Reader reads records, as a [catalog.Reader] does.
type Reader interface {
	Record(kind catalog.RecordKind, key string) (catalog.Record, error)
}

func read(reader Reader, project, name string) (envelope, error) {
	r, err := reader.Record(catalog.EgressSecretRecord, catalog.SecretKey(project, name))
	if err != nil {
		return envelope{}, err
	}
	return decode(r)
}

// Describe returns a secret without its value, on any member. A missing one is [catalog.ErrNotFound].
func Describe(reader Reader, project, name string) (Secret, error) {
	e, err := read(reader, project, name)
	return e.Public, err
}

// Open returns a secret with its value, on an edge or a control node. A missing one is [catalog.ErrNotFound].
func Open(reader Reader, ring *vault.Keyring, project, name string) (Secret, error) {
	e, err := read(reader, project, name)
	if err != nil {
		return Secret{}, err
	}
	s := Secret{Project: project, Name: name}
	whole, err := ring.Open(binding(s.String()), e.Sealed)
	if err != nil {
		return Secret{}, err
	}
	if json.Unmarshal(whole, &s) != nil { // its text could quote the value
		return Secret{}, fmt.Errorf("the secret %s is malformed: set it again", s)
	}
	return s, nil
}

// Inspect describes a record, even if it fails, and reports whether that was
// sealed before the vault's last rotation, so that a removed node may know its value.
func Inspect(ring *vault.Keyring, r catalog.Record) (s Secret, outdated bool, err error) {
	e, bad := decode(r)
	outdated, err = ring.Outdated(e.Sealed)
	return e.Public, outdated, cmp.Or(bad, err)
}

// Changed reports whether a change in the feed may be one of a secret.
func Changed(c catalog.Change) bool {
	return c.Table == catalog.Everything || c.Table == catalog.Records && strings.HasPrefix(c.Key, binding(""))
}
