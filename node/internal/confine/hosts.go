package confine

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// hostNames says which names the custom hosts depend on. It is never changed once it is made.
type hostNames struct {
	// shadowing holds the names that an edge would read in a custom host that lies under
	// a base domain. They are hashed, since that is all that is known of a link's token.
	shadowing map[string]string
	targets   map[string]string // the ids and apps to which hosts lead
}

func namesOf(hosts []catalog.Host, domains []catalog.Domain) hostNames {
	isDomain := make(map[string]bool, len(domains))
	for _, domain := range domains {
		isDomain[domain.Name] = true
	}
	names := hostNames{map[string]string{}, map[string]string{}}
	for _, host := range hosts {
		what := "the custom host " + host.Name
		names.targets[host.Sandbox+host.App] = what
		for i, c := range host.Name {
			if c != '.' || !isDomain[host.Name[i+1:]] {
				continue
			}
			// The dialects read a label as NAME, PORT-NAME or PORT-NAME-SUFFIX.
			label := host.Name[:i]
			names.shadowing[hash(label)] = what
			if port, name, ok := strings.Cut(label, "-"); ok && strings.Trim(port, "0123456789") == "" {
				short, _, _ := strings.Cut(name, "-")
				names.shadowing[hash(name)], names.shadowing[hash(short)] = what, what
			}
		}
	}
	return names
}

// hostCache keeps the [hostNames] until the feed shows a change of a host or a domain.
// Each new row needs them, and to read them all for each would cost a busy writer more than the write.
type hostCache struct {
	store *catalog.Store
	turn  chan struct{} // held while the rest is used

	names  *hostNames // nil until they are read
	cursor int64      // they show the feed's changes up to here at least
}

func newHostCache(store *catalog.Store) *hostCache {
	return &hostCache{store: store, turn: make(chan struct{}, 1)}
}

// get returns names that are no older than the call.
func (c *hostCache) get(ctx context.Context) (hostNames, error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return hostNames{}, ctx.Err()
	}
	if c.names != nil && c.advance() {
		return *c.names, nil
	}
	c.names, c.cursor = nil, c.store.Cursor()
	hosts, errHosts := c.store.Reader().Hosts()
	domains, errDomains := c.store.Reader().Domains()
	if err := errors.Join(errHosts, errDomains); err != nil {
		return hostNames{}, err
	}
	c.names = new(namesOf(hosts, domains))
	return *c.names, nil
}

// maxFollowed is how many changes are looked through. After more, it is as quick to read the hosts again.
const maxFollowed = 1024

// advance moves the cursor to the feed's end, and reports whether the names still hold there.
func (c *hostCache) advance() bool {
	changes, err := c.store.Changes(c.cursor, maxFollowed)
	if len(changes) > 0 {
		c.cursor = changes[len(changes)-1].Cursor
	}
	return err == nil && len(changes) < maxFollowed && !slices.ContainsFunc(changes, func(change catalog.Change) bool {
		return change.Table == catalog.Hosts || change.Table == catalog.Domains || change.Table == catalog.Everything
	})
}
