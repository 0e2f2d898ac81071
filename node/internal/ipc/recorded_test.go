package ipc

import (
	"net/netip"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/policy"
)

func TestRecordedMessagesStillRead(t *testing.T) {
	stamp := catalog.Stamp{Clock: 1 << 56, Origin: catalog.Origin{7}, Number: 9}
	at := time.Date(2026, 3, 2, 10, 15, 4, 0, time.UTC)
	fixture.JSON(t, "testdata/down-1.json", Down{
		Feed: true, Members: map[string]Peer{"ams": {Live: true, RTT: time.Millisecond}}, Gone: []string{"sjc"},
		Withheld: []catalog.Withheld{{Table: catalog.Sandboxes, Key: "web", Write: stamp}},
	})
	fixture.JSON(t, "testdata/up-1.json", Up{
		Acted: 12, Serving: true, Level: catalog.Level2, Governs: &policy.Worker{Networks: []netip.Prefix{netip.MustParsePrefix("10.88.0.0/16")}},
	})
	fixture.JSON(t, "testdata/usage-1.json", catalog.UsageReport{
		Counter: 3, AsOf: at, Final: true, Egress: true, Usage: []catalog.Usage{{Sandbox: "web", Life: stamp, LastActive: at, EgressIn: 4, EgressOut: 5}},
	})
}
