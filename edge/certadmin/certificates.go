// Package certadmin is the operator's side of the certificates and keys that all edges share: it makes
// them for a new mesh, and lists, imports, renews and removes them. It runs in commands, not in an edge.
package certadmin

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// renewPoll is how often a renewal's outcome is looked for.
	renewPoll = 200 * time.Millisecond
	// renewPatience is how long no edge may be ordering before a renewal gives up. The last in line waits 10 s.
	renewPatience = 20 * time.Second
)

// A RecordWriter has the local node sign and write records.
type RecordWriter interface {
	PutRecord(ctx context.Context, r catalog.Record) error
	DeleteRecord(ctx context.Context, kind catalog.RecordKind, key string) error
}

// Certificates is an operator's view of what the edges serve. Listing works on
// any member, and changes on an edge or a control node.
type Certificates struct {
	Self   *identity.Self
	Reader *catalog.Reader
	Node   RecordWriter
}

// A Certificate describes what is served for a name. Times are Unix milliseconds, and 0 for none.
type Certificate struct {
	Name      string `json:"name"`   // a host, or a wildcard such as *.example.com
	Source    string `json:"source"` // acme, import, or mesh for a leaf from the mesh's own CA
	Issuer    string `json:"issuer,omitempty"`
	Serial    string `json:"serial,omitempty"`
	Key       string `json:"key,omitempty"` // RSA, ECDSA or Ed25519
	Expires   int64  `json:"expires,omitempty"`
	Overdue   int64  `json:"overdue,omitempty"`    // when it should long have been replaced
	NextOrder int64  `json:"next_order,omitempty"` // where ACME is on
	OrderedBy string `json:"ordered_by,omitempty"` // the edge that made the last order
	LastError string `json:"last_error,omitempty"` // of that order
	Unused    bool   `json:"unused,omitempty"`     // no domain or host has the name

	// ChainError says why a client would refuse an imported chain. With UnknownRoot,
	// only one would that does not trust its root, which was not imported.
	ChainError  string `json:"chain_error,omitempty"`
	UnknownRoot bool   `json:"unknown_root,omitempty"`
}

// List describes every domain, every custom host that no domain covers, and every other stored certificate.
func (c Certificates) List() ([]Certificate, error) {
	subjects, err := acme.Subjects(c.Reader)
	if err != nil {
		return nil, err
	}
	stored, err := certs.Stored(c.Reader)
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	for _, subject := range subjects {
		names[subject] = true
	}
	for _, record := range stored {
		_, name, _ := strings.Cut(record.Key, "/")
		// An order for a domain stores one certificate under two names. Once is enough.
		if public, _ := sealed.Public[certs.Public](record); public.Source != certs.ACME || !c.isOrdered("*."+name) {
			names[name] = true
		}
	}
	return c.describe(slices.Sorted(maps.Keys(names)))
}

func (c Certificates) isOrdered(name string) bool {
	public, _, _ := certs.ReadPublic(c.Reader, name) // a missing one has no source
	return public.Source == certs.ACME
}

func (c Certificates) describe(names []string) ([]Certificate, error) {
	subjects, err := acme.Subjects(c.Reader)
	if err != nil {
		return nil, err
	}
	isSubject, used := map[string]bool{}, map[string]bool{}
	for _, subject := range subjects {
		_, parent, _ := strings.Cut(subject, ".")
		isSubject[subject], used[strings.TrimPrefix(subject, "*.")], used[subject], used["*."+parent] = true, true, true, true
	}
	list := make([]Certificate, 0, len(names))
	for _, name := range names {
		_, parent, _ := strings.Cut(name, ".")
		cert := Certificate{Name: name, Source: string(certs.MeshCA), Unused: !used[name] && !isSubject["*."+parent]}
		state, err := acme.ReadState(c.Reader, name)
		cert.OrderedBy, cert.LastError = state.Attempt.Edge, state.Attempt.Error
		if err != nil {
			cert.LastError = err.Error()
		}
		if state.Leaf != nil {
			cert.setStored(state.Public)
		}
		if due := state.Due(time.Now()); isSubject[name] && cert.OrderedBy != "" && !due.IsZero() {
			cert.NextOrder = due.UnixMilli()
		}
		list = append(list, cert)
		if public, _, err := c.stored(certs.RSAPrefix + name); err == nil {
			beside := Certificate{Name: name, Unused: cert.Unused}
			beside.setStored(public)
			list = append(list, beside)
		}
	}
	return list, nil
}

// setStored describes a public certificate. A chain that a CA sent by ACME is whole, so only an imported one is judged.
func (cert *Certificate) setStored(public certs.Public) {
	chain, err := public.Parse()
	if err == nil {
		leaf := chain[0]
		cert.Issuer, cert.Serial, cert.Key = leaf.Issuer.CommonName, leaf.SerialNumber.Text(16), leaf.PublicKeyAlgorithm.String()
		cert.Expires, cert.Overdue = leaf.NotAfter.UnixMilli(), certs.OverdueAt(leaf).UnixMilli()
	}
	cert.Source = string(public.Source)
	if err == nil && public.Source == certs.Imported {
		root, _ := x509.ParseCertificate(public.Root) // nil without one
		err = certs.Verify(chain, root, time.Now())
	}
	if err != nil {
		cert.ChainError, cert.UnknownRoot = err.Error(), errors.Is(err, certs.ErrUnknownRoot)
	}
}

// Renew has an edge order certificates now, whatever their age or backoff, and
// waits for the outcomes: a failed order shows as a LastError. With no names it
// renews all but the imported ones. If ctx ends first, the request still stands.
func (c Certificates) Renew(ctx context.Context, names ...string) ([]Certificate, error) {
	if c.Self.Vault == nil {
		return nil, vault.ErrNoVault
	}
	subjects, err := c.toRenew(names)
	if err != nil {
		return nil, err
	}
	id := rand.Text()
	for _, subject := range subjects {
		record, err := acme.Request(subject, id)
		if err == nil {
			err = c.Node.PutRecord(ctx, record)
		}
		if err != nil {
			return nil, fmt.Errorf("ask for %s: %w", subject, err)
		}
	}
	waiting := slices.Clone(subjects)
	for lastSign := time.Now(); ; {
		waiting = slices.DeleteFunc(waiting, func(subject string) bool {
			state, _ := acme.ReadState(c.Reader, subject) // describe reports the error
			return state.Answered(id)
		})
		switch {
		case len(waiting) == 0:
			return c.describe(subjects)
		case acme.Ordering(c.Reader):
			lastSign = time.Now()
		case time.Since(lastSign) > renewPatience:
			for _, subject := range waiting { // or it would fire whenever ACME is turned on
				_ = acme.Retract(ctx, c.Node, subject) // the error below is the one to act on
			}
			return nil, fmt.Errorf("no edge has taken up the order for %s: set acme.directory on the edges, and see that one is healthy", waiting[0])
		}
		if !wait.Sleep(ctx, renewPoll) {
			return nil, fmt.Errorf("the order for %s has not finished, and `sandmesh cert ls` will show its outcome: %w", waiting[0], ctx.Err())
		}
	}
}

func (c Certificates) toRenew(names []string) ([]string, error) {
	subjects, err := acme.Subjects(c.Reader)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		return slices.DeleteFunc(subjects, func(subject string) bool {
			state, _ := acme.ReadState(c.Reader, subject) // unreadable is not imported
			return state.Source == certs.Imported
		}), nil
	}
	var chosen []string
	for _, name := range names {
		name = certName(name)
		switch {
		case slices.Contains(subjects, name):
			chosen = append(chosen, name)
		case slices.Contains(subjects, "*."+name):
			chosen = append(chosen, "*."+name)
		default:
			return nil, fmt.Errorf("%s is no domain, nor a custom host outside them: add its row first, or see `sandmesh cert ls`", name)
		}
	}
	slices.Sort(chosen)
	return slices.Compact(chosen), nil
}

func certName(name string) string { return strings.TrimSuffix(strings.ToLower(name), ".") }
