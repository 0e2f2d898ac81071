package secrets

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// oneValue answers every key with the same value.
type oneValue []byte

func (v oneValue) Record(kind catalog.RecordKind, key string) (catalog.Record, error) {
	return catalog.Record{Kind: kind, Key: key, Value: v}, nil
}

func ringOf(roles identity.Roles) *vault.Keyring {
	return vault.Founding(must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "n", Roles: roles})))
}

func sample() Secret {
	return Secret{Project: "acme", Name: "api", Hosts: []string{"api.example", "*.eu.example"}, Header: "Authorization", Prefix: "Bearer ", Value: "hush"}
}

func TestASecretOpensOnlyAsItWasSealed(t *testing.T) {
	ring, typed := ringOf(identity.Edge), sample()
	typed.Hosts[0] = "API.example."
	stored := must(Seal(ring, typed))
	if bytes.Contains(stored, []byte("hush")) || strings.Contains(fmt.Sprintf("%v %+v", typed, &typed), "hush") {
		t.Errorf("the value shows in %s, or when it is printed", stored)
	}
	redirected := oneValue(bytes.Replace(stored, []byte("api.example"), []byte("bad.example"), 1))
	got := must(Open(redirected, ring, "acme", "api"))
	if !reflect.DeepEqual(got, sample()) {
		t.Errorf("it opens for %q", got.Hosts)
	}
	for host, want := range map[string]bool{"API.example": true, "a.b.eu.example": true, "eu.example": false, "x.api.example": false, "a\x00.eu.example": false} {
		if got.Covers(host) != want {
			t.Errorf("it covers %q: %v", host, !want)
		}
	}
	if _, err := Open(oneValue(stored), ring, "zed", "api"); err == nil {
		t.Error("it opens in another project")
	}
	if _, err := Open(oneValue(stored), ringOf(identity.Worker), "acme", "api"); !errors.Is(err, vault.ErrNoVault) {
		t.Errorf("on a worker: %v", err)
	}
}

func TestABadSecretIsRefusedWithItsFieldAndWithoutItsValue(t *testing.T) {
	ring := ringOf(identity.Edge)
	for _, c := range []struct {
		field  string
		change func(*Secret)
	}{
		{"name", func(s *Secret) { s.Name = "../zed/api" }},
		{"hosts", func(s *Secret) { s.Hosts = nil }},
		{"hosts", func(s *Secret) { s.Hosts[0] = "api.example:8443" }},
		{"hosts", func(s *Secret) { s.Hosts[0] = "198.51.100.1" }},
		{"hosts", func(s *Secret) { s.Hosts[0] = "db.internal" }},
		{"header", func(s *Secret) { s.Header = "Authorization: hush" }},
		{"header", func(s *Secret) { s.Header = "host" }},
		{"prefix", func(s *Secret) { s.Prefix = "a\r\n" }},
		{"value", func(s *Secret) { s.Value = "" }},
		{"value", func(s *Secret) { s.Value = "hush\r\nHost: x" }},
		{"value", func(s *Secret) { s.Value = strings.Repeat("hush", MaxValue) }},
	} {
		s := sample()
		c.change(&s)
		_, err := Seal(ring, s)
		if bad, ok := errors.AsType[*catalog.FieldError](err); !ok || bad.Field != c.field || strings.Contains(err.Error(), "hush") {
			t.Errorf("got %v, want an error of %s", err, c.field)
		}
	}
}

func TestASecretOfFormat1StillOpens(t *testing.T) {
	stored := oneValue(must(os.ReadFile("testdata/format1.json")))
	ring := vault.Founding(&identity.Self{Vault: new(identity.Vault)}) // it was sealed under a key of zeros
	if got, err := Open(stored, ring, "acme", "api"); err != nil || !reflect.DeepEqual(got, sample()) {
		t.Errorf("got %v for %q, %v", got, got.Hosts, err)
	}
	if got := must(Describe(stored, "acme", "api")); got.Value != "" || !got.Covers("api.example") {
		t.Errorf("a worker reads the hosts %q and the value %q", got.Hosts, got.Value)
	}
	if _, err := Describe(oneValue(`{"format":2}`), "acme", "api"); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a newer format gives %v", err)
	}
}

func TestTheLargestSecretFitsARecord(t *testing.T) {
	const room = 60 << 10 // a record may have 64 KiB, with its key and signature
	ring, s := ringOf(identity.Edge), sample()
	s.Hosts = nil
	for i := range maxHosts {
		s.Hosts = append(s.Hosts, fmt.Sprintf("%s%053d.example", strings.Repeat(strings.Repeat("a", 63)+".", 3), i))
	}
	for _, char := range []string{"<", `"`} {
		s.Prefix, s.Value = strings.Repeat(char, maxHeader), strings.Repeat(char, MaxValue)
		stored := must(Seal(ring, s))
		if len(stored) > room || must(Open(oneValue(stored), ring, "acme", "api")).Value != s.Value {
			t.Errorf("a value of %s takes %d bytes, or opens as another", char, len(stored))
		}
	}
}
