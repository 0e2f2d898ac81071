package confine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sandmesh/sandmesh/catalog"
)

// rivals says whose visitors an edit could take, each in words for the refusal, or "".
//
// An edge reads a name as a sandbox's id first, then as an app, then as a link's token, and last as
// part of a custom host. So a new row can divert visitors without touching the row that they meant.
type rivals struct {
	shadowed    string // an app, token or custom host that the edited row's name would come before
	inherited   string // a custom host that leads to this id, and was set up for an earlier sandbox
	appShadowed string // a link or custom host that the row's app would come before
	tokenOwner  string // what else an SSH visitor means by the sandbox's token
}

// findRivals returns the rivals of each edit. It reads before the transaction, in which all other writes would wait for it.
func (s *Server) findRivals(ctx context.Context, worker string, p proposal) ([]rivals, error) {
	f := finder{s.reader, worker, sync.OnceValues(func() (hostNames, error) { return s.hosts.get(ctx) })}
	found := make([]rivals, len(p.Edits))
	for i, e := range p.Edits {
		var err error
		switch {
		case e.Table == catalog.Sandboxes && e.Sandbox != nil:
			found[i], err = f.ofSandbox(e)
		case e.Table == catalog.Links && !e.Existed:
			var hosts hostNames
			hosts, err = f.hosts()
			found[i].shadowed = hosts.shadowing[e.Key]
		}
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

type finder struct {
	reader *catalog.Reader
	worker string
	hosts  func() (hostNames, error) // called only for a new name
}

func (f finder) ofSandbox(e edit) (r rivals, err error) {
	old, err := f.reader.Row(e.Key)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return r, err
	}
	next, err := e.over(old)
	if err != nil {
		return r, err
	}
	if next.TokenSHA256 != "" && next.HasSSHPort() {
		if r.tokenOwner, err = f.tokenOwner(next.TokenSHA256); err != nil {
			return r, err
		}
	}
	if next.App != "" && (next.App != old.App || e.Base != old.ETag) {
		hosts, errHosts := f.hosts()
		link, errLink := f.linkOwner(hash(next.App))
		if err := errors.Join(errHosts, errLink); err != nil {
			return r, err
		}
		r.appShadowed = cmp.Or(link, hosts.shadowing[hash(next.App)])
	}
	// Only an edit of the very version that is here is sure to keep its name. Any other
	// may meet another row by the time of the transaction, such as none at all.
	if e.Base != "" && e.Base == old.ETag && next.Domain == old.Domain {
		return r, nil
	}
	hosts, errHosts := f.hosts()
	replicas, errReplicas := f.reader.Replicas(e.Key)
	token, errToken := f.tokenOwner(hash(e.Key)) // the SSH gateway too reads an id before a token
	r.shadowed, r.inherited = cmp.Or(token, hosts.shadowing[hash(e.Key)]), hosts.targets[e.Key]
	if len(replicas) > 0 {
		r.shadowed = "the app " + e.Key
	}
	return r, errors.Join(errHosts, errReplicas, errToken)
}

// tokenOwner names another worker's sandbox, or a link, that has the token.
func (f finder) tokenOwner(tokenSHA256 string) (string, error) {
	holders, err := f.reader.ByToken(tokenSHA256)
	if err != nil {
		return "", err
	}
	if i := slices.IndexFunc(holders, func(s *catalog.Sandbox) bool { return s.Placement.Worker != f.worker }); i >= 0 {
		return fmt.Sprintf("sandbox %q", holders[i].ID), nil
	}
	return f.linkOwner(tokenSHA256)
}

func (f finder) linkOwner(tokenSHA256 string) (string, error) {
	link, err := f.reader.Link(tokenSHA256)
	if errors.Is(err, catalog.ErrNotFound) {
		return "", nil
	}
	return fmt.Sprintf("a link to sandbox %q", link.Sandbox), err
}

func hash(name string) string {
	sum := sha256.Sum256([]byte(name))
	return hex.EncodeToString(sum[:])
}
