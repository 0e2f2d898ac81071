package doctor

import (
	"fmt"
	"strings"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// checkWriters names the workers and the invites that can write every route. A worker runs
// other people's code, so whoever breaks out of a sandbox there can take any other's visitors.
func (e *exam) checkWriters() {
	const check = "writers"
	nodes, err := e.reader.Nodes()
	if err != nil {
		return // the checks of the services say why
	}
	var plain, byRole []string
	for _, n := range nodes {
		switch {
		case n.ReadOnly || !n.Roles.Has(identity.Worker):
		case n.Roles == identity.Worker:
			plain = append(plain, n.Name)
		default:
			byRole = append(byRole, n.Name)
		}
	}
	if len(plain) > 0 {
		e.note(warn(check, "these workers can write every route: "+strings.Join(plain, ", "),
			"unless they must, replace each: `sandmesh nodes rm NAME`, then join from an empty directory with `sandmesh invite --roles worker`"))
	}
	if len(byRole) > 0 {
		e.note(ok(check, "these workers can write every route, as they are edges or control nodes too: %s", strings.Join(byRole, ", ")))
	}
	if len(plain)+len(byRole) == 0 {
		e.note(ok(check, "no worker can write another's routes"))
	}
	if e.Self.Authority == nil {
		return
	}
	invites, err := enrol.Store{Dir: e.Dir}.List()
	if err != nil {
		e.note(warn(check, "cannot read the invites: "+err.Error(), "run this as the directory's owner, or mend the file"))
	}
	for _, invite := range invites {
		if invite.Roles.Has(identity.Worker) && !invite.ReadOnly && !invite.Expired(e.Now) && !invite.UsedUp() {
			e.note(warn(check, fmt.Sprintf("the invite %s admits workers that can write every route", invite.ID()),
				fmt.Sprintf("unless it must, use `sandmesh invite rm %s`, and make another with `sandmesh invite --roles worker`", invite.ID())))
		}
	}
}
