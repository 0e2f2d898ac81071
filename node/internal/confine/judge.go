package confine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// A sandboxWrite is all that decides whether a worker may write a sandbox.
type sandboxWrite struct {
	id        string
	project   string              // the worker's own, if it has one
	old, next *catalog.SandboxRow // nil before an insert, and after a delete
	redo      bool                // the worker says that it repeats a lost write
	rivals
}

// judgeSandbox refuses every write but these: a new row on the worker itself, under an id that
// names nothing else, and a change or the delete of a row that is placed on it. The columns that
// say whose a row is, and whose visitors it shares, stay as a writer set them.
// But a project's worker, which writes in that project alone, may name its apps, networks and secrets.
//
// A redo may also leave a network and lose secrets. The worker could delete the row, so that gives it no
// power. Any other write is refused it, since the worker could not put back what it dropped by mistake.
func judgeSandbox(worker string, w sandboxWrite) error {
	if w.old != nil && w.old.Worker != worker {
		return forbidden(worker, "sandbox %q is not placed on it", w.id)
	}
	if w.old != nil && w.project != "" && w.old.Project != w.project {
		return forbidden(worker, "sandbox %q is not in its project, %s", w.id, w.project)
	}
	if w.next == nil {
		return nil
	}
	old := catalog.SandboxRow{Worker: worker, Generation: 1, Project: cmp.Or(w.project, catalog.DefaultProject)}
	if w.old != nil {
		old = *w.old
	}
	had, has := secretsOf(&old), secretsOf(w.next)
	gainsSecret := slices.ContainsFunc(has, func(secret string) bool { return !slices.Contains(had, secret) })
	switch {
	case w.next.Worker != worker:
		return forbidden(worker, "it cannot place sandbox %q anywhere but on itself", w.id)
	case w.next.Generation != old.Generation:
		return forbidden(worker, "it cannot set the generation of sandbox %q", w.id)
	case w.next.Project != "" && w.next.Project != old.Project:
		return forbidden(worker, "it cannot set the project of sandbox %q", w.id)
	case w.next.App != old.App && w.project != "" && w.appShadowed != "":
		return forbidden(worker, "the app %q would take the visitors of %s", w.next.App, w.appShadowed)
	case w.next.App != old.App && w.project == "":
		return forbidden(worker, "it cannot set the app of sandbox %q", w.id)
	case w.next.Network != old.Network && w.project == "" && (w.next.Network != "" || !w.redo):
		return forbidden(worker, "it cannot set the network of sandbox %q", w.id)
	case !slices.Equal(has, had) && w.project == "" && (gainsSecret || !w.redo):
		return forbidden(worker, "it cannot set the secrets in the policy of sandbox %q", w.id)
	case w.old != nil && w.next.App != "" && w.next.Domain != old.Domain && w.project == "":
		return forbidden(worker, "it cannot set the domain of sandbox %q, which would then join the app %s there", w.id, old.App)
	case w.shadowed != "" && (w.old == nil || w.next.Domain != old.Domain):
		return forbidden(worker, "the id %q would take the visitors of %s", w.id, w.shadowed)
	case w.inherited != "" && w.old == nil:
		return forbidden(worker, "the id %q would take the visitors of %s", w.id, w.inherited)
	case w.tokenOwner != "" && (w.next.TokenSHA256 != old.TokenSHA256 || w.next.Ports != old.Ports):
		return forbidden(worker, "the token of sandbox %q would take the SSH visitors of %s", w.id, w.tokenOwner)
	}
	return nil
}

// secretsOf lists the secrets that a row's policy names. One that cannot be read has none, and is never stored.
func secretsOf(r *catalog.SandboxRow) []string {
	p, err := policy.Parse(r.Egress)
	if err != nil {
		return nil
	}
	return slices.Compact(slices.Sorted(slices.Values(p.Secrets)))
}

// A linkWrite is all that decides whether a worker may write a link.
type linkWrite struct {
	project   string               // the worker's own, if it has one
	sandboxes []catalog.SandboxRow // to which the link leads, before the write and after it
	shadowed  string               // a custom host whose visitors a link with this token would get, or ""
}

// judgeLink lets a worker write only the links of its own sandboxes.
func judgeLink(worker string, w linkWrite) error {
	for _, s := range w.sandboxes {
		if w.project != "" && s.Project != w.project {
			return forbidden(worker, "the link leads to sandbox %q, which is not in its project", s.ID)
		}
		if s.Worker != worker {
			return forbidden(worker, "the link leads to sandbox %q, which is not placed on it", s.ID)
		}
	}
	if w.shadowed != "" {
		return forbidden(worker, "the link's token would take the visitors of %s", w.shadowed)
	}
	return nil
}

func forbidden(worker, format string, args ...any) error {
	return &client.Error{
		Code:    client.CodeForbidden,
		Message: fmt.Sprintf("%s is a confined worker, and %s: write through an edge or a control node", worker, fmt.Sprintf(format, args...)),
	}
}
