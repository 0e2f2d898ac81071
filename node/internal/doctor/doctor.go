// Package doctor examines a node, its host and its paths to its peers, and says
// what to do about each fault. It changes nothing, and works with the node stopped.
package doctor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// The verdicts of a [Finding].
const (
	OK   = "ok"
	Warn = "warn" // it works, but less well than it could, or not for long
	Fail = "fail"
)

// A Finding is the outcome of one check.
type Finding struct {
	Check   string `json:"check"`
	Verdict string `json:"verdict"`
	Detail  string `json:"detail"`
	Fix     string `json:"fix,omitempty"` // for every verdict but OK
}

// A Subject is the node to examine.
type Subject struct {
	probe.Prober
	Self   *identity.Self
	Config *config.Config
	Status client.Status
	Now    time.Time
}

// maxAsk is how long a service has to try all its peers.
const maxAsk = 90 * time.Second

// An exam gathers findings.
type exam struct {
	Subject
	reader   *catalog.Reader
	findings []Finding
}

// Examine runs every check that the node's roles call for.
func Examine(ctx context.Context, p Subject) []Finding {
	e := &exam{Subject: p, reader: catalog.OpenReader(p.Dir.Path(datadir.CatalogFile))}
	defer e.reader.Close()
	e.checkServices()
	e.checkKernelTLS()
	e.checkWireGuard()
	e.checkEgress(ctx)
	e.checkEdges(ctx)
	e.checkUngoverned()
	e.checkPorts(ctx)
	e.checkDescriptors(ctx)
	e.checkGossip(ctx)
	e.checkBackhaul(ctx)
	e.checkWriters()
	e.checkDomains()
	e.checkCertificates()
	return e.findings
}

// ExamineHost runs the checks that need no node yet: whether this host could run the services in p.Status.
func ExamineHost(ctx context.Context, p Subject) []Finding {
	e := &exam{Subject: p}
	if _, onHost := p.Network.(*network.System); onHost {
		e.checkKernelTLS()
		// The package's unit gives the backhaul a privilege that its user's own commands lack.
		if p.Dir != datadir.System || os.Geteuid() == 0 {
			e.checkWireGuard()
		}
	}
	e.checkPorts(ctx)
	return e.findings
}

func ok(check, format string, args ...any) Finding {
	return Finding{Check: check, Verdict: OK, Detail: fmt.Sprintf(format, args...)}
}

func warn(check, detail, fix string) Finding { return Finding{check, Warn, detail, fix} }
func fail(check, detail, fix string) Finding { return Finding{check, Fail, detail, fix} }

func (e *exam) note(findings ...Finding) { e.findings = append(e.findings, findings...) }

// maxHealthy is how many healthy findings of one check get a line each.
const maxHealthy = 12

// noteEach keeps a large fleet's healthy peers from burying the others.
func (e *exam) noteEach(findings []Finding) {
	faults := slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool { return f.Verdict == OK })
	if healthy := len(findings) - len(faults); healthy > maxHealthy {
		findings = append([]Finding{ok(findings[0].Check, "%d are in order", healthy)}, faults...)
	}
	e.note(findings...)
}

// service returns a service's status, and whether the node needs it at all.
func (e *exam) service(name string) (client.Service, bool) {
	for _, s := range e.Status.Services {
		if s.Name == name {
			return s, true
		}
	}
	return client.Service{}, false
}

func running(s client.Service) bool { return s.PID != 0 }

func (e *exam) checkServices() {
	const check = "service"
	for _, s := range e.Status.Services {
		switch detail := s.Name + ": " + s.Detail; {
		case !running(s):
			e.note(fail(check, s.Name+" is not running, or does not answer", "start it with `"+e.Dir.StartCommand(s.Name)+"`, and read its log if it stops"))
		case !s.Ready:
			e.note(fail(check, detail, "see to the faults below; if there are none, read its log"))
		case s.Withdrawn:
			e.note(warn(check, detail, "use `sandmesh undrain` if it was drained; otherwise see to its paths to the workers"))
		default:
			e.note(ok(check, "%s", detail))
		}
	}
	for _, warning := range e.Status.Warnings {
		e.note(warn("catalog", warning, "see `sandmesh status` and the node's log"))
	}
}
