package acme

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// The keys of this package's records of kind [catalog.CertRecord].
const (
	leaseKey      = "issuer"
	attemptPrefix = "attempt/" // and a subject
	requestPrefix = "renew/"   // and a subject
	advicePrefix  = "advice/"  // and a subject
)

// Let's Encrypt allows a name five failed validations an hour, and an order may try
// two kinds of challenge. So the waits are 15 s, 4 min, 64 min and then 6 h, and an
// order after one of the two short waits tries only one kind: four failures an hour at most.
const (
	firstBackoff  = 15 * time.Second
	backoffGrowth = 16
	maxBackoff    = 6 * time.Hour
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

	Wait  time.Duration `json:"wait,omitempty"`  // the CA's Retry-After
	Cause string        `json:"cause,omitempty"` // the last of these failures that was not a rate limit
}

// failed returns the attempt that follows a, and failed. A rate limit is the
// result of what went wrong before, so it does not take the place of that in the error.
func (a Attempt) failed(err error) Attempt {
	text := fmt.Sprintf("%.*s", maxErrorText, err)
	next := Attempt{Failures: a.Failures + 1, Error: text, Cause: text}
	if t, ok := errors.AsType[throttled](err); ok {
		next.Wait = t.wait
	}
	if isProblem(err, acme.ProblemTypeRateLimited) {
		next.Cause = a.Cause
		if a.Cause != "" {
			next.Error = a.Cause + "; since then: " + text
		}
	}
	return next
}

// retryAt is when the backoff after this attempt ends.
func (a Attempt) retryAt() time.Time {
	if a.Failures == 0 {
		return time.Time{}
	}
	wait := firstBackoff
	for n := 1; n < a.Failures && wait < maxBackoff; n++ {
		wait *= backoffGrowth
	}
	return a.At.Add(max(min(wait, maxBackoff), a.Wait))
}

// A State is all that the catalog says about one name's certificate.
type State struct {
	certs.Public                   // empty without a public certificate
	Leaf         *x509.Certificate // nil likewise
	Attempt      Attempt           // zero before the first order
	request      string            // the latest request to renew
	advice       advice            // about this Leaf, or zero
}

// ReadState reads a name's state. A host with no certificate of its own has that of a wildcard that covers it.
func ReadState(records sealed.Reader, name string) (State, error) {
	public, leaf, err := certs.ReadPublic(records, name)
	if _, parent, _ := strings.Cut(name, "."); errors.Is(err, catalog.ErrNotFound) {
		public, leaf, err = certs.ReadPublic(records, "*."+parent)
	}
	attempt, attemptErr := read[Attempt](records, attemptPrefix+name)
	request, requestErr := read[string](records, requestPrefix+name)
	state := State{Public: public, Leaf: leaf, Attempt: attempt, request: request}
	said, adviceErr := read[advice](records, advicePrefix+name)
	if leaf != nil && said.Serial == leaf.SerialNumber.Text(16) {
		state.advice = said
	}
	return state, errors.Join(ignoreMissing(err), attemptErr, requestErr, adviceErr)
}

// requested reports whether an operator is waiting for an order.
func (s State) requested() bool { return s.request != "" && s.request != s.Attempt.Request }

// renewAt is when the certificate should be replaced, and zero without one.
func (s State) renewAt() time.Time {
	switch {
	case s.Leaf == nil:
		return time.Time{}
	case s.advice.RenewAt.IsZero():
		return certs.RenewAt(s.Leaf)
	}
	return earlier(s.advice.RenewAt, certs.LatestRenewal(s.Leaf))
}

// nextWork is when to order, or before that to ask the CA for advice about a certificate that was ordered for this name.
func (s State) nextWork(now time.Time) time.Time {
	switch due := s.Due(now); {
	case s.Source != certs.ACME || s.Attempt.At.IsZero():
		return due
	case s.advice.AskAgain.IsZero():
		return earlier(due, s.Attempt.At.Add(minAdvicePause))
	default:
		return earlier(due, s.advice.AskAgain)
	}
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

// Due is when the next order should be made. A time that has passed, zero too, means now.
func (s State) Due(now time.Time) time.Time {
	if s.requested() {
		return time.Time{}
	}
	due := s.renewAt()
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
