// Package acme orders public certificates and answers the CA's challenges. All of
// its state is in catalog records, so any edge can answer, and any can take over.
package acme

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mholt/acmez/v3/acme"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxOrders is how many orders run side by side, and maxRound how many run
	// before the issuer looks again at what is most urgent.
	maxOrders = 4
	maxRound  = 32
	// maxDirty bounds the names awaiting a second look; beyond it all get one.
	maxDirty = 4096

	requestTimeout = 30 * time.Second
	// pollEvery paces an edge that has work and waits for its turn.
	pollEvery = time.Second
	// troublePause follows a failure of the catalog or the node.
	troublePause = 5 * time.Second
	// maxRest bounds a rest, as timers do not follow a wall clock that is set.
	maxRest = 10 * time.Minute
)

// An EAB is an external account binding: a key id, and a MAC key in unpadded base64url.
type EAB = acme.EAB

// Config is what an Issuer needs.
type Config struct {
	Directory string
	Email     string           // may be empty
	RootsPEM  []byte           // empty takes the system's
	EAB       EAB              // zero unless the CA needs an external account
	Dial      network.DialFunc // nil takes the host's network
	HTTP01    bool             // whether the edges serve plain HTTP

	Self    *identity.Self
	Keyring *vault.Keyring
	Catalog Catalog
	Records sealed.Writer
	// Healthy lists the healthy edges by name, in order. Only those order.
	Healthy func() []string
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer // may be nil
}

// An Issuer keeps the certificates of the catalog's domains and hosts current.
type Issuer struct {
	cfg       Config
	transport *http.Transport
	client    *acme.Client
	orders    *prometheus.CounterVec
	wake      wait.Signal

	// Owned by Run.
	due  map[string]time.Time // by subject
	left map[string]time.Time // when to delete the records of a name that is no longer a subject
	turn turn

	mu       sync.Mutex
	dirty    map[string]bool // names to read again
	allDirty bool
}

// New checks the settings. It does not contact the CA.
func New(cfg Config) (*Issuer, error) {
	if u, err := url.Parse(cfg.Directory); err != nil || u.Scheme != "https" || u.Host == "" {
		return nil, fmt.Errorf("acme.directory: %q is not an https URL", cfg.Directory)
	}
	transport := &http.Transport{DialContext: cfg.Dial}
	if len(cfg.RootsPEM) > 0 {
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(cfg.RootsPEM) {
			return nil, errors.New("acme.ca_file holds no PEM certificate")
		}
	}
	return &Issuer{
		cfg: cfg, transport: transport,
		client: &acme.Client{
			Directory:  cfg.Directory,
			UserAgent:  "sandmesh",
			HTTPClient: &http.Client{Transport: retryAfterReader{transport, cfg.Now}, Timeout: requestTimeout},
		},
		orders: promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_edge_acme_orders_total",
			Help: "Certificate orders made by this edge, by result.",
		}, []string{"result"}),
		wake:     wait.NewSignal(),
		due:      map[string]time.Time{},
		left:     map[string]time.Time{},
		dirty:    map[string]bool{},
		allDirty: true,
	}, nil
}

// Apply takes note of changes to the catalog. It does not block.
func (i *Issuer) Apply(changes []catalog.Change) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, c := range changes {
		kind, key, _ := strings.Cut(c.Key, "/")
		_, name, named := strings.Cut(key, "/")
		switch {
		case c.Table == catalog.Everything, c.Table == catalog.Domains, len(i.dirty) >= maxDirty:
			i.allDirty = true
		case c.Table == catalog.Hosts:
			i.dirty[c.Key] = true
		case c.Table == catalog.Records && kind == string(catalog.CertRecord) && named:
			i.dirty[name] = true
			i.allDirty = i.allDirty || strings.HasPrefix(key, certs.PublicPrefix+"*.") // it may cover hosts
		}
	}
	if i.allDirty || len(i.dirty) > 0 {
		i.wake.Raise()
	}
}

// Run orders what is due until ctx ends.
func (i *Issuer) Run(ctx context.Context) error {
	for ctx.Err() == nil {
		rest, err := i.step(ctx)
		if err != nil && ctx.Err() == nil {
			i.cfg.Log.Warn("cannot order certificates now", "err", err)
			i.Apply([]catalog.Change{{Table: catalog.Everything}})
			wait.Sleep(ctx, troublePause)
		}
		if rest > 0 {
			i.wake.Wait(ctx, rest)
		}
	}
	return nil
}

// step does one round of work if there is any and it is this edge's turn, and says how long to rest.
func (i *Issuer) step(ctx context.Context) (rest time.Duration, err error) {
	if err := i.refresh(); err != nil {
		return 0, err
	}
	subjects, untilOrder := urgent(i.due, i.cfg.Now())
	former, untilSweep := urgent(i.left, i.cfg.Now())
	if len(subjects)+len(former) == 0 {
		i.turn = turn{}
		return min(untilOrder, untilSweep), nil
	}
	holder, stamp, err := i.holder()
	if err != nil || !i.turn.mayClaim(i.cfg.Self.Name, holder, stamp, i.cfg.Healthy(), time.Now()) {
		return pollEvery, err
	}
	return 0, i.withLease(ctx, func(ctx context.Context) error { return i.round(ctx, subjects, former) })
}

// refresh reads again the names that have changed.
func (i *Issuer) refresh() error {
	i.mu.Lock()
	dirty, all := i.dirty, i.allDirty
	i.dirty, i.allDirty = map[string]bool{}, false
	i.mu.Unlock()
	if all {
		subjects, err := Subjects(i.cfg.Catalog)
		if err != nil {
			return err
		}
		attempts, err := i.cfg.Catalog.Records(catalog.CertRecord, attemptPrefix)
		if err != nil {
			return fmt.Errorf("read past orders: %w", err)
		}
		for _, record := range attempts {
			subjects = append(subjects, strings.TrimPrefix(record.Key, attemptPrefix))
		}
		for _, name := range slices.AppendSeq(subjects, maps.Keys(i.due)) {
			dirty[name] = true
		}
	}
	for name := range dirty {
		if err := i.plan(name); err != nil {
			return err
		}
	}
	return nil
}

func (i *Issuer) plan(name string) error {
	delete(i.due, name)
	delete(i.left, name)
	wanted, err := isSubject(i.cfg.Catalog, name)
	if err != nil {
		return err
	}
	state, err := ReadState(i.cfg.Catalog, name)
	switch {
	case err != nil: // as when a newer build wrote it; the other names must go on
		i.cfg.Log.Warn("not renewing a certificate", "name", name, "err", err)
	case wanted:
		i.due[name] = state.nextWork(i.cfg.Now())
	case state.Attempt.At.IsZero():
	case state.Source == certs.ACME: // it stays while it is young, so that a row that comes back needs no new order
		i.left[name] = certs.RenewAt(state.Leaf)
	default:
		i.left[name] = time.Time{}
	}
	return nil
}

// urgent returns a round's worth of the subjects whose time has come, wildcards first, and the time until the next one's.
func urgent(times map[string]time.Time, now time.Time) (subjects []string, rest time.Duration) {
	rest = maxRest
	for subject, due := range times {
		if due.After(now) {
			rest = min(rest, due.Sub(now))
		} else {
			subjects = append(subjects, subject)
		}
	}
	slices.Sort(subjects) // "*" sorts before letters and digits
	return subjects[:min(len(subjects), maxRound)], rest
}

func (i *Issuer) round(ctx context.Context, subjects, former []string) error {
	defer i.transport.CloseIdleConnections()
	if err := i.sweep(ctx, former); err != nil {
		return err
	}
	account := sync.OnceValues(func() (acme.Account, error) { return i.account(ctx) })
	var orders errgroup.Group
	orders.SetLimit(maxOrders)
	for _, subject := range subjects {
		orders.Go(func() error { return i.attempt(ctx, subject, account) })
	}
	err := orders.Wait()
	for _, subject := range subjects { // the feed may be slower than the next step
		err = errors.Join(err, i.plan(subject))
	}
	return err
}

// sweep deletes the challenges that a dead issuer left, and the records of names that no row has.
func (i *Issuer) sweep(ctx context.Context, former []string) error {
	stale, err := i.cfg.Catalog.Records(catalog.ChallengeRecord, "")
	if err != nil {
		return fmt.Errorf("read the challenges: %w", err)
	}
	for _, name := range former {
		if err := i.plan(name); err != nil { // its row may have come back
			return err
		}
		if _, still := i.left[name]; still {
			stale = append(stale, i.remains(name)...)
			delete(i.left, name)
		}
	}
	for _, record := range stale {
		if err := i.cfg.Records.DeleteRecord(ctx, record.Kind, record.Key); ignoreMissing(err) != nil {
			return fmt.Errorf("delete %s: %w", record.Key, err)
		}
	}
	return nil
}

// remains names what orders left behind for a former subject. An imported certificate is the operator's, and stays.
func (i *Issuer) remains(subject string) (records []catalog.Record) {
	var keys []string
	for _, name := range names(subject) {
		needed, err := i.needs(name)
		if public, _, _ := certs.ReadPublic(i.cfg.Catalog, name); err == nil && !needed && public.Source == certs.ACME {
			keys = append(keys, certs.PublicPrefix+name)
		}
	}
	for _, key := range append(keys, requestPrefix+subject, advicePrefix+subject, attemptPrefix+subject) {
		records = append(records, catalog.Record{Kind: catalog.CertRecord, Key: key})
	}
	return records
}

// needs reports whether a current subject keeps a certificate under the name: a domain may have become a host, or the reverse.
func (i *Issuer) needs(name string) (bool, error) {
	if wanted, err := isSubject(i.cfg.Catalog, name); wanted || err != nil {
		return wanted, err
	}
	return isSubject(i.cfg.Catalog, "*."+name)
}
