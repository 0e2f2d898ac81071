package scenario

import (
	"cmp"
	"slices"

	"github.com/sandmesh/sandmesh/internal/policy"
)

// markGoverning gives every worker the egress service, if a step needs one.
func (s *Scenario) markGoverning() {
	governed := slices.ContainsFunc(s.Steps, func(step Step) bool {
		return step.Publish != nil && step.Publish.Network+step.Publish.Egress != "" || step.Expect != nil && step.Expect.Reaches+step.Expect.CannotReach != ""
	})
	for i := range s.Nodes {
		s.Nodes[i].Governs = governed && !s.Nodes[i].Edge
	}
}

// egressOf checks what a publish says about the sandbox's own connections.
func (r *rehearsal) egressOf(path string, p *Publish) {
	if p.Network != "" && !sandboxID.MatchString(p.Network) {
		r.add(join(path, "network"), "a network's name is 1 to 57 of a-z, 0-9 and inner hyphens, not %q", p.Network)
	}
	if p.Egress == "" {
		return
	}
	if _, err := policy.Parse(p.Egress); err != nil {
		r.add(join(path, "egress"), "egress must be a policy in JSON: %v", err)
	}
}

// outbound checks an expectation that a sandbox reaches a host, or cannot.
func (r *rehearsal) outbound(path string, e *Expect) {
	r.sandbox(join(path, "sandbox"), e.Sandbox)
	host := cmp.Or(e.Reaches, e.CannotReach)
	id, private := policy.PrivateName(host)
	switch plain, _ := policy.Name(host); {
	case plain != host || host == "":
		r.add(join(path, e.Kind), "%s must be a host name in lower case, such as pypi.org or db.internal, not %q", e.Kind, host)
	case private:
		r.sandbox(join(path, e.Kind), id)
	case e.Worker != "":
		r.add(join(path, "worker"), "worker says where a private name answers, and %s is none", host)
	}
	if e.Worker != "" {
		r.role(join(path, "worker"), e.Worker, false)
	}
}
