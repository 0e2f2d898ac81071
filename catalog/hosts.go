package catalog

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A Host is a custom host name for one port of a sandbox or an app.
type Host struct {
	Name    string
	Sandbox string // exactly one of Sandbox and App is set
	App     string
	Port    uint16
	// Domain is the only one whose rows the host leads to. It is filled in from the sandbox,
	// or the app's oldest replica, and is empty until there is one.
	Domain string
	// Project is likewise the only one. It is filled in when the host is written.
	Project string
}

// A host's domain is a part of its own, so that filling it in cannot undo a user's write elsewhere.
// That part also says what the host led to. If a write that knew nothing of it has pointed the host elsewhere, the domain is void.
const (
	hostDomainPart   = 1
	fieldHostLeadsTo = 1
)

var hostCodec = newCodec("hosts", checkHostTarget,
	col("name", keySlot, text, check.Host, func(h *Host) *string { return &h.Name }),
	col("sandbox", slot{0, 0}, text, optional(check.ID), func(h *Host) *string { return &h.Sandbox }),
	col("app", slot{0, 1}, text, optional(check.ID), func(h *Host) *string { return &h.App }),
	col("port", slot{0, 2}, portNumber, between[uint16](1, math.MaxUint16), func(h *Host) *uint16 { return &h.Port }),
	col("domain", slot{hostDomainPart, 0}, text, optional(check.Host), func(h *Host) *string { return &h.Domain }),
	col("project", slot{0, 3}, projectName, optional(check.ID), func(h *Host) *string { return &h.Project }),
)

var hostsTable = &descriptor{
	id:          Hosts,
	materialize: materializeHost,
	retract:     hostCodec.deleteSQL,
	relog:       hostCodec.relogSQL,
	drain:       hostCodec.drainBy(putHost),
	bulk:        true,
}

// maxHosts bounds the hosts of a project, whose keys could otherwise fill every edge's memory with them.
// The default project has no keys of its own, and no limit.
const maxHosts = 10_000

// materializeHost indexes a host under its project, unless that is the default one.
func materializeHost(t txn, r *row.Row) (engine.Index, error) {
	h := hostOf(r)
	t.tables.hostCount.note(h.Project)
	return engine.Index{Owner: sqlite.Nullable(projectName.encode(h.Project))}, hostCodec.materialize(t, &h)
}

func checkHostTarget(h *Host) error {
	if (h.Sandbox == "") == (h.App == "") {
		return &FieldError{"sandbox", "exactly one of sandbox and app must be set"}
	}
	return nil
}

func (h *Host) leadsTo() string { return h.Sandbox + "/" + h.App }

func hostOf(r *row.Row) Host {
	h := hostCodec.decode(r)
	if r.Fields(hostDomainPart).At[fieldHostLeadsTo] != h.leadsTo() {
		h.Domain = ""
	}
	return *h
}

// withDomain fills in a host's domain, if it has none and what it leads to exists.
func withDomain(v *engine.View, h Host) Host {
	if h.Domain != "" {
		return h
	}
	var oldest *row.Row
	if h.App == "" {
		if stored := v.Load(Sandboxes, h.Sandbox); stored.Served() && projectOfRow(stored.Row) == h.Project {
			oldest = stored.Row
		}
	} else {
		v.Each(`SELECT data FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 1 AND tag = ?`, func(s *sqlite.Stmt) {
			if r := v.Parse(s.Text(0)); r != nil && projectOfRow(r) == h.Project && (oldest == nil || oldest.Life.After(r.Life)) {
				oldest = r
			}
		}, h.App)
	}
	h.Domain = oldest.Fields(accessPart).At[fieldDomain]
	return h
}

// putHost keeps the host's domain unless the write names another, or points the host elsewhere.
func putHost(t txn, h Host) error {
	if err := hostCodec.check(&h); err != nil {
		return err
	}
	e := beginEdit(t, Hosts, h.Name)
	var old Host
	if e.was.Served() {
		old = hostOf(e.was.Row)
	}
	if err := settleHostProject(t, &old, &h); err != nil {
		return err
	}
	if h.Project != old.Project && h.Project != DefaultProject && t.tables.hostCount.reached(t, Hosts, h.Project, maxHosts) {
		return fmt.Errorf("%w: the project %s may have %d custom hosts; delete some", ErrTooLarge, h.Project, maxHosts)
	}
	switch _, known := t.tables.naming.domain(h.Domain); {
	case h.Domain != "" && h.Domain != old.Domain:
		if !known && t.tables.source != fromOutside {
			return &FieldError{"domain", fmt.Sprintf("%s is not in the domains table; add it there first", h.Domain)}
		}
	case h.leadsTo() == old.leadsTo():
		h.Domain = old.Domain
	default:
		h.Domain = ""
	}
	h = withDomain(&t.View, h)
	e.fields = hostCodec.encode(t, &h, e.was.LiveRow())
	e.fields[hostDomainPart].At[fieldHostLeadsTo] = h.leadsTo()
	return e.apply(t)
}

// bindHosts stores the domain of each host that this node answers for and that was
// written before what it leads to, or by the first release. Until then readers work it out.
func bindHosts(ctx context.Context, ts *tables) error {
	due, err := read(ts.engine.Readers, func(v *engine.View) (due []string, _ error) {
		var ours func(Origin) bool
		v.Each(`SELECT name FROM hosts WHERE domain IS NULL`, func(s *sqlite.Stmt) {
			if ours == nil {
				ours = answersFor(ts.self.Key, readNodes(v))
			}
			if stored := v.Load(Hosts, s.Text(0)); stored.Served() && ours(stored.Newest().Origin) && withDomain(v, hostOf(stored.Row)).Domain != "" {
				due = append(due, stored.Key)
			}
		})
		return due, nil
	})
	for names := range slices.Chunk(due, maxSweep) {
		err = ts.writeInBackground(ctx, func(t txn) error {
			for _, name := range names {
				if stored := t.Load(Hosts, name); stored.Served() {
					if err := putHost(t, hostOf(stored.Row)); err != nil {
						return err
					}
				}
			}
			return nil
		})
	}
	return err
}
