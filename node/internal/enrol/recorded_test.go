package enrol

import (
	"net/netip"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestARecordedDryRunStillReads(t *testing.T) {
	fixture.JSON(t, "testdata/request-1.json", request{
		Secret: []byte{1}, Name: "home", Key: []byte{2}, Proof: []byte{3}, Level: catalog.Level2, OutboundOnly: true, DryRun: true,
		Reach: &reach{Addr: netip.MustParseAddr("192.0.2.1"), Ports: []Port{{Kind: "udp", Number: 7946}}, Nonce: []byte{4}},
	})
	fixture.JSON(t, "testdata/replies-1.json", []reply{
		{Preview: &Preview{Roles: identity.Worker, Control: identity.Control | identity.Edge}, Level: catalog.Level2},
		{Refusal: &Refusal{Reason: ReasonOutboundOnly, Message: "only for a worker"}, Level: catalog.Level2},
	})
}
