package acme

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// The keys of this package's records of kind [catalog.CertRecord].
const (
	leaseKey      = "issuer"
	attemptPrefix = "attempt/" // and a subject
	requestPrefix = "renew/"   // and a subject
)

const (
	// firstBackoff grows fourfold with each failure, which keeps a name that cannot
	// be validated near the five failures an hour that public CAs allow.
	firstBackoff = 15 * time.Second
	maxBackoff   = 6 * time.Hour
)

// Catalog is the part of [catalog.Reader] that orders depend on.
type Catalog interface {
	certs.Catalog
	Hosts() ([]catalog.Host, error)
}

// Subjects lists what needs a certificate: "*.<domain>" for each domain, and each
// custom host that none of those covers. Nothing else is ever ordered.
func Subjects(c Catalog) ([]string, error) {
	domains, err := c.Domains()
	if err != nil {
		return nil, fmt.Errorf("read the domains: %w", err)
	}
	hosts, err := c.Hosts()
	if err != nil {
		return nil, fmt.Errorf("read the hosts: %w", err)
	}
	var subjects []string
	for _, d := range domains {
		subjects = append(subjects, "*."+d.Name)
	}
	for _, h := range hosts {
		if !covered(domains, h.Name) {
			subjects = append(subjects, h.Name)
		}
	}
	return subjects, nil
}

func covered(domains []catalog.Domain, host string) bool {
	_, parent, _ := strings.Cut(host, ".")
	return slices.ContainsFunc(domains, func(d catalog.Domain) bool { return d.Name == host || d.Name == parent })
}

// isSubject is [Subjects] for one name.
func isSubject(c Catalog, name string) (bool, error) {
	domains, err := c.Domains()
	if err != nil {
		return false, fmt.Errorf("read the domains: %w", err)
	}
	if base, ok := strings.CutPrefix(name, "*."); ok {
		return slices.ContainsFunc(domains, func(d catalog.Domain) bool { return d.Name == base }), nil
	}
	if _, err := c.Host(name); err != nil {
		return false, ignoreMissing(err)
	}
	return !covered(domains, name), nil
}

// names lists what a subject's certificate names. A wildcard does not cover its own domain.
func names(subject string) []string {
	if base, ok := strings.CutPrefix(subject, "*."); ok {
		return []string{subject, base}
	}
	return []string{subject}
}

// An Attempt is the outcome of a subject's latest order.
type Attempt struct {
	Edge     string    `json:"edge"`
	At       time.Time `json:"at"`
	Error    string    `json:"error,omitempty"`
	Failures int       `json:"failures,omitempty"` // in a row
	Request  string    `json:"request,omitempty"`  // the request to renew that it answered
}

// retryAt is when the backoff after this attempt ends.
func (a Attempt) retryAt() time.Time {
	if a.Failures == 0 {
		return time.Time{}
	}
	wait := firstBackoff
	for n := 1; n < a.Failures && wait < maxBackoff; n++ {
		wait *= 4
	}
	return a.At.Add(min(wait, maxBackoff))
}

// A State is all that the catalog says about one name's certificate.
type State struct {
	Source  certs.Source      // empty without a public certificate
	Leaf    *x509.Certificate // nil likewise
	Attempt Attempt           // zero before the first order
	request string            // the latest request to renew
}

// ReadState reads a name's state. A host with no certificate of its own has that of a wildcard that covers it.
func ReadState(records sealed.Reader, name string) (State, error) {
	public, leaf, err := certs.ReadPublic(records, name)
	if _, parent, _ := strings.Cut(name, "."); errors.Is(err, catalog.ErrNotFound) {
		public, leaf, err = certs.ReadPublic(records, "*."+parent)
	}
	attempt, attemptErr := read[Attempt](records, attemptPrefix+name)
	request, requestErr := read[string](records, requestPrefix+name)
	return State{Source: public.Source, Leaf: leaf, Attempt: attempt, request: request},
		errors.Join(ignoreMissing(err), attemptErr, requestErr)
}

// Due is when the next order should be made. A time that has passed, zero too, means now.
func (s State) Due(now time.Time) time.Time {
	if s.request != "" && s.request != s.Attempt.Request {
		return time.Time{}
	}
	var due time.Time
	if s.Leaf != nil {
		due = certs.RenewAt(s.Leaf)
	}
	// An attempt dated far ahead came from a wrong clock, and must not hold up renewal.
	if retry := s.Attempt.retryAt(); retry.After(due) && s.Attempt.At.Before(now.Add(maxBackoff)) {
		return retry
	}
	return due
}

// Answered reports whether an order was made for the request with this id, or for one that replaced it.
func (s State) Answered(id string) bool {
	return s.Attempt.Request == id || (s.request != "" && s.Attempt.Request == s.request)
}

// Request makes the record that asks for an order now. The [Attempt] that answers it repeats the id.
func Request(subject, id string) (catalog.Record, error) {
	return sealed.Plain(catalog.CertRecord, requestPrefix+subject, id)
}

// Retract deletes a subject's [Request].
func Retract(ctx context.Context, records sealed.Writer, subject string) error {
	return records.DeleteRecord(ctx, catalog.CertRecord, requestPrefix+subject)
}

// Ordering reports whether an edge has claimed the right to order.
func Ordering(records sealed.Reader) bool {
	_, err := records.Record(catalog.CertRecord, leaseKey)
	return err == nil
}

// read returns the zero value for a missing record.
func read[T any](records sealed.Reader, key string) (value T, err error) {
	record, err := records.Record(catalog.CertRecord, key)
	if err != nil {
		return value, ignoreMissing(err)
	}
	return sealed.Public[T](record)
}

func ignoreMissing(err error) error {
	if errors.Is(err, catalog.ErrNotFound) {
		return nil
	}
	return err
}
