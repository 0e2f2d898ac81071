package catalog

import (
	"cmp"
	"math"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// Domains and hosts have one part each. The positions of its fields are stored.
const (
	domainDialect = iota
	domainOrigins
)

const (
	hostSandbox = iota
	hostApp
	hostPort
)

// portOf reads a port. One that is out of range reads as 0, which fails its check.
func portOf(n int64) uint16 {
	if n < 0 || n > math.MaxUint16 {
		return 0
	}
	return uint16(n)
}

func domainOf(r *row.Row) Domain {
	f := r.Fields(0)
	origins, reason := check.Lines(f.At[domainOrigins])
	if reason != "" {
		origins = []string{""} // fails the row's check
	}
	return Domain{Name: r.Key, Dialect: f.At[domainDialect], Origins: origins}
}

func (d Domain) check() error {
	var f faults
	f.add("name", check.Host(d.Name))
	f.add("dialect", check.Dialect(d.Dialect))
	_, reason := check.Lines(check.JoinLines(d.Origins))
	f.add("origins", cmp.Or(reason, check.Origins(d.Origins)))
	return f.err
}

func (d Domain) encode(f *row.Fields) {
	f.At[domainDialect], f.At[domainOrigins] = d.Dialect, check.JoinLines(d.Origins)
}

func hostOf(r *row.Row) Host {
	f := r.Fields(0)
	return Host{Name: r.Key, Sandbox: f.At[hostSandbox], App: f.At[hostApp], Port: portOf(f.Int(hostPort))}
}

func (h Host) check() error {
	var f faults
	f.add("name", check.Host(h.Name))
	f.optional("sandbox", h.Sandbox, check.ID)
	f.optional("app", h.App, check.ID)
	if (h.Sandbox == "") == (h.App == "") {
		f.add("sandbox", "exactly one of sandbox and app must be set")
	}
	f.add("port", check.Between(int64(h.Port), 1, math.MaxUint16))
	return f.err
}

func (h Host) encode(f *row.Fields) {
	f.At[hostSandbox], f.At[hostApp] = h.Sandbox, h.App
	f.SetInt(hostPort, int64(h.Port))
}
