package catalog

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A SandboxRow is a sandbox as its columns spell it. Zero values stand for the defaults.
type SandboxRow struct {
	ID             string
	Worker         string
	Target         string
	State          string
	Generation     int64  // 0 leaves it to the catalog
	Ports          string // JSON
	AllPorts       bool
	Access         string
	TokenSHA256    string
	SSHKeys        []string
	Domain         string
	App            string
	IdleTimeout    int64 // seconds
	Wake           bool
	MaxConnections int64
	Labels         string // JSON
	Project        string // empty keeps the row's
	AllowFrom      string // JSON; empty keeps the row's
	RateLimit      int64
	Egress         string // JSON; this and the next two may be [AsItWas]
	Network        string
	Device         string
	Life           string `json:"-"` // see [LifeName]; ignored when writing
	ETag           string // changes with every write of the row; ignored when writing
}

// The parts of a sandbox, each of which merges as a whole, and their fields. All positions are stored.
const (
	placementPart = iota
	accessPart
	settingsPart
	lossesPart // only once the row has been displaced; see claims.go
	egressPart // only once the row has had a policy or a network; see egress.go

	sandboxParts = settingsPart + 1 // that every row has
)

const (
	fieldWorker = iota
	fieldTarget
	fieldState
	fieldClaimed    // the write that last changed worker or target; empty for the life's first
	fieldLastWorker // the worker that was named last, while none is
	fieldDisplaces  // the claim displaced its rivals, at a level at which every writer does
	fieldProject    // the same in every version of a life
	fieldDevice
)

const (
	fieldPorts = iota
	fieldAccess
	fieldDomain
	fieldToken
	fieldApp
	fieldAllPorts
	fieldSSHKeys
	fieldPortClaims // target ports that were first published after the life began, each with its write
	fieldAllowFrom
)

const (
	fieldLabels = iota
	fieldIdleTimeout
	fieldWake
	fieldMaxConnections
	fieldRateLimit
)

const (
	fieldEgress = iota
	fieldNetwork
)

var sandboxCodec = newCodec("sandboxes", checkPlaced,
	col("id", keySlot, text, check.ID, func(c *SandboxRow) *string { return &c.ID }),

	col("worker", slot{placementPart, fieldWorker}, text, optional(check.Worker), func(c *SandboxRow) *string { return &c.Worker }),
	col("target", slot{placementPart, fieldTarget}, textAs(respellTarget), optional(reasonOf(check.Target)), func(c *SandboxRow) *string { return &c.Target }),
	col("state", slot{placementPart, fieldState}, textOr("running"), oneOf("running", "paused"), func(c *SandboxRow) *string { return &c.State }),
	col("generation", slot{placementPart, noField}, integer, between[int64](1, row.MaxRank), func(c *SandboxRow) *int64 { return &c.Generation }),

	col("ports", slot{accessPart, fieldPorts}, document("[]", check.RespellPorts, check.StoredPorts), reasonOf(check.Ports), func(c *SandboxRow) *string { return &c.Ports }),
	col("all_ports", slot{accessPart, fieldAllPorts}, boolean, nil, func(c *SandboxRow) *bool { return &c.AllPorts }),
	col("access", slot{accessPart, fieldAccess}, textOr("private"), oneOf("private", "public"), func(c *SandboxRow) *string { return &c.Access }),
	col("token_sha256", slot{accessPart, fieldToken}, text, optional(check.Hash), func(c *SandboxRow) *string { return &c.TokenSHA256 }),
	col("ssh_keys", slot{accessPart, fieldSSHKeys}, lines(""), checkSSHKeys, func(c *SandboxRow) *[]string { return &c.SSHKeys }),
	col("domain", slot{accessPart, fieldDomain}, text, optional(check.Host), func(c *SandboxRow) *string { return &c.Domain }),
	col("app", slot{accessPart, fieldApp}, text, optional(check.ID), func(c *SandboxRow) *string { return &c.App }),

	col("idle_timeout", slot{settingsPart, fieldIdleTimeout}, integer, between[int64](0, check.MaxSeconds), func(c *SandboxRow) *int64 { return &c.IdleTimeout }),
	col("wake", slot{settingsPart, fieldWake}, boolean, nil, func(c *SandboxRow) *bool { return &c.Wake }),
	col("max_connections", slot{settingsPart, fieldMaxConnections}, integer, between[int64](0, check.MaxConnection), func(c *SandboxRow) *int64 { return &c.MaxConnections }),
	col("labels", slot{settingsPart, fieldLabels}, document("{}", asWritten, check.StoredLabels), check.Labels, func(c *SandboxRow) *string { return &c.Labels }),

	col("project", slot{placementPart, fieldProject}, projectName, check.ID, func(c *SandboxRow) *string { return &c.Project }),
	col("allow_from", slot{accessPart, fieldAllowFrom}, networkList, reasonOf(parseNetworks), func(c *SandboxRow) *string { return &c.AllowFrom }),
	col("rate_limit", slot{settingsPart, fieldRateLimit}, rateLimit, between[int64](0, maxRateLimit), func(c *SandboxRow) *int64 { return &c.RateLimit }),

	col("egress", slot{egressPart, fieldEgress}, policyText, optional(checkPolicy), func(c *SandboxRow) *string { return &c.Egress }),
	col("network", slot{egressPart, fieldNetwork}, keptText, optional(check.ID), func(c *SandboxRow) *string { return &c.Network }),
	col("device", slot{placementPart, fieldDevice}, keptText, optional(check.Device), func(c *SandboxRow) *string { return &c.Device }),
)

var sandboxesTable = &descriptor{
	id:          Sandboxes,
	materialize: materializeSandbox,
	retract:     sandboxCodec.deleteSQL,
	relog:       sandboxCodec.relogSQL,
	drain:       sandboxCodec.drainBy(drainSandbox),
	deleting:    deletingSandbox,
	changed:     sandboxChanged,
	worker:      func(r *row.Row) string { return r.Fields(placementPart).At[fieldWorker] },
	bulk:        true,
}

func respellTarget(target string) string {
	if addr, reason := check.Target(target); reason == "" {
		return addr.String()
	}
	return target
}

func checkPlaced(c *SandboxRow) error {
	switch {
	case c.State == "paused":
	case c.Worker == "":
		return &FieldError{"worker", "is required unless the sandbox is paused"}
	case c.Target == "":
		return &FieldError{"target", "is required unless the sandbox is paused"}
	}
	return nil
}

// columnsOf reads a live row's columns, except the ETag.
func columnsOf(r *row.Row) *SandboxRow {
	c := sandboxCodec.decode(r)
	c.Generation = int64(r.Parts[placementPart].Rank)
	return c
}

func sandboxRowOf(r *row.Row) SandboxRow {
	c := columnsOf(r)
	c.ETag, c.Life = etagOf(r), LifeName(r.Life)
	return *c
}

func etagOf(r *row.Row) string {
	stamps := make([]byte, 0, 128)
	for _, p := range r.Parts {
		stamps = row.AppendStamp(stamps, p.Stamp, Stamp{})
	}
	sum := sha256.Sum256(stamps)
	return hex.EncodeToString(sum[:12])
}

// materializeSandbox indexes a sandbox under its worker and target, under its app, and, if it has an SSH port, under its token.
func materializeSandbox(t txn, r *row.Row) (index engine.Index, err error) {
	if len(r.Parts) < sandboxParts {
		return index, row.ErrMalformed
	}
	c := t.tables.checked
	if c == nil || c.ID != r.Key {
		c = columnsOf(r)
		if err := sandboxCodec.check(c); err != nil {
			return index, err
		}
	}
	sandboxCodec.materializeChecked(t, c)
	index.Tag = sqlite.Nullable(c.App)
	if c.Worker != "" {
		index.Owner = sqlite.Nullable(addressKey(c.Worker, c.Target))
		if len(r.Parts) > lossesPart && sandboxOf(r).dead() {
			index.Owner += deadSuffix
		}
	}
	if c.TokenSHA256 != "" && c.HasSSHPort() {
		index.Login = sqlite.Nullable(c.TokenSHA256)
	}
	return index, nil
}

// HasSSHPort reports whether the row's token also names it at the SSH gateway.
func (c *SandboxRow) HasSSHPort() bool {
	return strings.Contains(c.Ports, "{") && slices.ContainsFunc(c.ports(), func(p check.Port) bool { return p.Protocol == string(SSH) })
}

// ports reads the ports column. One that fails its check has none.
func (c *SandboxRow) ports() []check.Port {
	ports, _ := check.Ports(c.Ports)
	return ports
}

// onWorker returns a worker's sandboxes.
func onWorker(v *engine.View, worker string) []*row.Row {
	return v.Rows(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ?`, worker+" ", worker+"!")
}

// repairDocuments has the public table show what Go reads in the rows that the first release stored.
func repairDocuments(v *engine.View) {
	v.Each(`SELECT id, ports, labels FROM sandboxes WHERE ports GLOB '*{*' OR labels <> '{}'`, func(s *sqlite.Stmt) {
		ports, labels := s.Text(1), s.Text(2)
		if p, l := check.StoredPorts(ports), check.StoredLabels(labels); p != ports || l != labels {
			v.Exec(`UPDATE sandboxes SET ports = ?, labels = ? WHERE id = ?`, p, l, s.Text(0))
		}
	})
}

func deletingSandbox(t txn, was engine.Stored) error {
	if err := keepLosersDead(t, was.Row); err != nil {
		return err
	}
	if err := writeEpitaph(t, was); err != nil {
		return err
	}
	return deleteLinksOf(t, was)
}

func sandboxChanged(t txn, id string, was, now engine.Stored) {
	sameLife := was.Served() && now.Served() && was.Life == now.Life
	if was.Served() {
		noteHolder(t, was.Row, now.Row)
	}
	if was.Served() && !sameLife {
		feed(t, Change{Table: Sandboxes, Key: id, Deleted: true, Payload: endOfLife(was.Row)})
		usageEnded(t, was.Row, now.Row)
		lifeEnded(t, id, was.Life)
	}
	if now.Served() {
		feed(t, Change{Table: Sandboxes, Key: id})
	}
	if now.Served() && !sameLife {
		usageBegan(t, now.Row)
	}
	claimsChanged(t, id, was, now)
	appChanged(t, was, now)
	leftApp(t, was, now)
	if !sameLife {
		relistLinks(t, id)
	} else if was.Parts[placementPart].Stamp != now.Parts[placementPart].Stamp {
		placementChanged(t, id)
	}
}

func drainSandbox(t txn, c SandboxRow) error {
	if c.Generation == 1 { // the column's default, which a REPLACE puts back
		c.Generation = 0
	}
	put, err := prepareSandbox(t, &c, nil)
	if errors.Is(err, ErrGenerationLowered) && t.tables.source == fromOutside {
		c.Generation = 0
		put, err = prepareSandbox(t, &c, nil)
	}
	if err != nil {
		return err
	}
	put.store(t)
	return t.Err
}

// A sandboxPut is a prepared edit of a sandbox, with the checked columns that it was made from.
type sandboxPut struct {
	prepared
	columns *SandboxRow
}

func (p *sandboxPut) store(t txn) {
	t.tables.checked = p.columns
	defer func() { t.tables.checked = nil }()
	p.prepared.store(t)
}

// prepareSandbox prepares a write of the parts that have changed, and of those of the named columns. It displaces
// the sandbox's rivals, and leaves c as it will be stored, but for the life and the ETag.
func prepareSandbox(t txn, c *SandboxRow, named []string) (*sandboxPut, error) {
	e := beginEdit(t, Sandboxes, c.ID)
	keepUnnamed(t, e.was.LiveRow(), c)
	keepRestrictions(e.was.LiveRow(), c)
	keepEgress(e.was.LiveRow(), c, named)
	sandboxCodec.normalize(c)
	if first, ok := t.tables.naming.domain(""); ok && c.Domain == "" {
		c.Domain = first.Name
	}
	var err error
	if c.Generation, err = generationFor(e.was.LiveRow(), c); err != nil {
		return nil, err
	}
	if err := sandboxCodec.check(c); err != nil {
		return nil, err
	}
	if err := cmp.Or(checkSandboxProject(t, e.was.LiveRow(), c), checkRestrictionsKnown(t, c), checkNetworkRules(c), checkGoverned(t, e.was.LiveRow(), c)); err != nil {
		return nil, err
	}
	if err := checkAtPublish(t, e.was, c); err != nil {
		return nil, err
	}
	e.named, e.forced = named, sandboxCodec.partsOf(named)
	e.forced[accessPart] = e.forced[accessPart] || slices.Contains(named, "token")
	e.claims, err = displaceRivals(t, e.was.LiveRow(), c, named)
	if err != nil {
		return nil, err
	}
	e.stamp = t.NextStamp(e.was.Row) // the displacements have taken numbers
	put := &sandboxPut{columns: c}
	put.prepared, err = sandboxEdit(t, e, c).prepare(t)
	return put, err
}

// sandboxEdit completes an edit with checked columns.
func sandboxEdit(t txn, e edit, c *SandboxRow) edit {
	e.fields, e.rank = sandboxCodec.encode(t, c, e.was.LiveRow()), uint64(c.Generation)
	// A write that names the part's columns must win over a policy that it has not seen, even if it leaves them empty.
	if c.Egress == "" && c.Network == "" && (!e.was.Live() || len(e.was.Parts) <= egressPart) && (!e.forced[egressPart] || t.tables.level < Level2) {
		e.fields = e.fields[:sandboxParts]
	}
	dateClaims(t, e, c)
	return e
}

// generationFor decides a write's generation. It rises only when the row names
// a new worker, so that the old worker's pause cannot undo a failover.
func generationFor(was *row.Row, c *SandboxRow) (int64, error) {
	if was == nil {
		return cmp.Or(c.Generation, 1), nil
	}
	current, placement := int64(was.Parts[placementPart].Rank), was.Fields(placementPart)
	switch {
	case c.Generation < 0:
		return c.Generation, nil // for the row's check to refuse
	case c.Generation != 0 && c.Generation < current:
		return 0, ErrGenerationLowered
	case c.Worker != "" && c.Worker != cmp.Or(placement.At[fieldWorker], placement.At[fieldLastWorker]):
		return max(c.Generation, current+1), nil
	}
	return max(c.Generation, current), nil
}
