package viaedge

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
)

const (
	// maxMembers bounds the rows that are remembered, over all networks. Beyond it the others are forgotten, and read again when asked for.
	maxMembers = 1 << 17
	// maxReadBack is how many changed rows of one batch are read. Beyond it, forgetting every network is cheaper.
	maxReadBack = 1024
)

// IsPrivateName reports whether a name, as a DNS query may spell it, lies under .internal.
func IsPrivateName(name string) bool {
	return strings.HasSuffix(strings.ToLower(strings.TrimSuffix(name, ".")), ".internal")
}

// IsPrivateAddr reports whether an address is of the kind that private names get.
func IsPrivateAddr(addr netip.Addr) bool {
	_, ok := privateaddr.To4(addr)
	return ok
}

// Names maps private names to addresses and back, within the network of the sandbox that asks.
// A name that is not in that network gives [catalog.ErrNotFound], whether or not it exists elsewhere.
// It is safe for concurrent use.
type Names struct {
	reader *catalog.Reader

	mu       sync.Mutex // never held across I/O
	networks map[networkKey]*network
	members  map[string]member      // of those networks, by id
	reading  map[*[]string]struct{} // for each read of a network under way, the ids that have changed meanwhile
}

type networkKey struct{ project, name string }

// A member is what its network knows of a row.
type member struct {
	network networkKey
	id, app string
}

func memberOf(row *catalog.Sandbox) member {
	return member{networkKey{row.Project, row.Egress.Network}, row.ID, row.Access.App}
}

// NewNames returns Names that need Apply for every batch of the change feed.
func NewNames(reader *catalog.Reader) *Names {
	return &Names{reader: reader, networks: make(map[networkKey]*network), members: make(map[string]member), reading: make(map[*[]string]struct{})}
}

// Given returns the id or the app for which one sandbox was given an IPv4 address, or "". To that sandbox
// the address stands for no other, whichever names have joined the network or left it since.
type Given func(netip.Addr) string

// Lookup returns the id or the app that a query such as "db.internal." means, and its IPv4 address.
func (n *Names) Lookup(caller *catalog.Sandbox, query string, given Given) (string, netip.Addr, error) {
	plain, _ := policy.Name(query)
	name, ok := policy.PrivateName(plain)
	if !ok {
		return "", netip.Addr{}, catalog.ErrNotFound
	}
	for _, addr := range privateaddr.Of(name) {
		owner, err := n.At(caller, addr, given)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return "", netip.Addr{}, err
		}
		if owner == name {
			return name, addr, nil
		}
	}
	return "", netip.Addr{}, catalog.ErrNotFound
}

// At returns the id or the app that an address of either family stands for.
func (n *Names) At(caller *catalog.Sandbox, addr netip.Addr, given Given) (name string, err error) {
	v4, _ := privateaddr.To4(addr)
	kept := given(v4) // which may read a file, so not under the lock
	err = n.within(caller, func(nw *network) bool { name = nw.ownerOf(v4, kept); return name != "" })
	return name, err
}

// within calls find with the caller's network, under the lock.
func (n *Names) within(caller *catalog.Sandbox, find func(*network) bool) error {
	key := memberOf(caller).network
	if key.name == "" {
		return catalog.ErrNotFound
	}
	n.mu.Lock()
	nw := n.networks[key]
	found := nw != nil && find(nw)
	n.mu.Unlock()
	if nw == nil {
		var err error
		if found, err = n.load(key, find); err != nil {
			return err
		}
	}
	if !found {
		return catalog.ErrNotFound
	}
	return nil
}

// load reads a network, calls find with it, and remembers it.
//
// Apply knows nothing of a network until it is remembered, so a change that it applies during the
// read would be lost. It therefore notes the ids for each read under way, and those are read again.
func (n *Names) load(key networkKey, find func(*network) bool) (found bool, _ error) {
	missed := new([]string)
	n.mu.Lock()
	n.reading[missed] = struct{}{}
	n.mu.Unlock()
	rows, err := n.read(key)

	n.mu.Lock()
	delete(n.reading, missed)
	nw := n.networks[key]
	if err == nil && nw == nil {
		nw = n.remember(key, rows)
	}
	found = err == nil && find(nw)
	n.mu.Unlock()
	n.refresh(*missed)
	return found, err
}

func (n *Names) read(key networkKey) ([]*catalog.Sandbox, error) {
	ready, err := n.reader.Ready()
	if err != nil {
		return nil, err
	}
	if !ready {
		return nil, catalog.ErrNotReady
	}
	return n.reader.Network(key.project, key.name)
}

// remember needs the lock.
func (n *Names) remember(key networkKey, rows []*catalog.Sandbox) *network {
	if len(n.members)+len(n.networks)+len(rows) > maxMembers {
		n.forgetAll()
	}
	nw := &network{claims: make(map[netip.Addr]map[string]int)}
	n.networks[key] = nw
	for _, row := range rows {
		n.set(row.ID, memberOf(row))
	}
	return nw
}

// forgetAll needs the lock.
func (n *Names) forgetAll() {
	clear(n.networks)
	clear(n.members)
}

// set brings one row up to date. The zero member is a row that is gone. It needs the lock.
func (n *Names) set(id string, now member) {
	was, known := n.members[id]
	if known && was == now {
		return
	}
	if known {
		n.networks[was.network].remove(was)
		delete(n.members, id)
	}
	if nw := n.networks[now.network]; nw != nil {
		nw.add(now)
		n.members[id] = now
	}
}

// everything stands for all ids.
const everything = ""

// Apply acts on a batch of the change feed.
func (n *Names) Apply(changes []catalog.Change) {
	var ids []string
	for _, change := range changes {
		switch change.Table {
		case catalog.Sandboxes:
			ids = append(ids, change.Key)
		case catalog.Everything:
			ids = append(ids, everything)
		}
	}
	n.refresh(ids)
}

// refresh reads rows again. Two calls may cross, and the one with the older version may store it last.
// So whoever has changed what is known of a row reads it once more.
func (n *Names) refresh(ids []string) {
	n.mu.Lock()
	for missed := range n.reading {
		*missed = append(*missed, ids...)
	}
	if len(ids) > maxReadBack || slices.Contains(ids, everything) {
		n.forgetAll()
	}
	none := len(n.networks) == 0
	n.mu.Unlock()
	for i := 0; i < len(ids) && !none; i++ {
		for n.reread(ids[i]) {
		}
	}
}

// reread reports whether it has changed what is known of a row.
func (n *Names) reread(id string) (changed bool) {
	row, err := n.reader.Sandbox(id)
	n.mu.Lock()
	defer n.mu.Unlock()
	was := n.members[id]
	switch {
	case err == nil:
		n.set(id, memberOf(row))
	case errors.Is(err, catalog.ErrNotFound):
		n.set(id, member{})
	default:
		n.forgetAll()
	}
	return n.members[id] != was
}
