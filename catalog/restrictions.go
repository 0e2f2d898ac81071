package catalog

// A program that knows nothing of allow_from and rate_limit writes whole rows without them, and must
// not lift them by that. So their default in SQL is NULL, which stands for the value that the row has.

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

const (
	// anyNetwork is the allow_from that admits all. It is stored as no field.
	anyNetwork   = "[]"
	maxNetworks  = 256
	maxRateLimit = 1_000_000
	// rateAsItWas is the RateLimit of a row that SQL has written without one.
	rateAsItWas = math.MinInt64
)

var networkList = kind[string]{
	encode: func(list string) string {
		if list == anyNetwork {
			return ""
		}
		return list
	},
	decode:    func(field string) string { return cmp.Or(field, anyNetwork) },
	bind:      text.bind,
	scan:      text.scan,
	normalize: check.Compact,
}

var rateLimit = kind[int64]{
	encode: integer.encode,
	decode: integer.decode,
	bind:   integer.bind,
	scan: func(s *sqlite.Stmt, column int) int64 {
		if s.Value(column) == nil {
			return rateAsItWas
		}
		return s.Int(column)
	},
}

// parseNetworks reads allow_from. An entry is a network, or one address.
func parseNetworks(list string) (networks []netip.Prefix, reason string) {
	entries, reason := check.Lines(list)
	if len(entries) > maxNetworks {
		return nil, fmt.Sprintf("may have %d entries", maxNetworks)
	}
	for i, entry := range entries {
		network, err := netip.ParsePrefix(entry)
		if addr, bad := check.Target(entry); bad == "" {
			network, err = addr.Prefix(addr.BitLen())
		}
		if err != nil || network.Addr().Is4In6() {
			return nil, fmt.Sprintf("entry %d must be a network such as 198.51.100.0/24, or an IP address", i+1)
		}
		networks = append(networks, network)
	}
	return networks, reason
}

// keepRestrictions fills in those that a write has left to the catalog. Was is nil for a new life.
func keepRestrictions(was *row.Row, c *SandboxRow) {
	if c.AllowFrom == "" {
		c.AllowFrom = networkList.decode(was.Fields(accessPart).At[fieldAllowFrom])
	}
	if c.RateLimit == rateAsItWas {
		c.RateLimit = row.DecodeInt(was.Fields(settingsPart).At[fieldRateLimit])
	}
}

// checkRestrictionsKnown refuses what a node of the first release would ignore.
func checkRestrictionsKnown(t txn, c *SandboxRow) error {
	switch {
	case t.tables.level >= Level2:
	case c.AllowFrom != anyNetwork:
		return requireLevel(&t.View, Level2, "allow_from")
	case c.RateLimit != 0:
		return requireLevel(&t.View, Level2, "rate_limit")
	case c.Egress != "":
		return requireLevel(&t.View, Level2, "egress")
	case c.Network != "":
		return requireLevel(&t.View, Level2, "network")
	case c.Device != "":
		return requireLevel(&t.View, Level2, "device")
	case slices.ContainsFunc(c.ports(), func(p check.Port) bool { return p.Access == "internal" }):
		return requireLevel(&t.View, Level2, "an internal port")
	}
	return nil
}
