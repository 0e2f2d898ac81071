package doctor

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/edge/certadmin"
)

func TestVerdicts(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	days := func(n int) int64 { return now.AddDate(0, 0, n).UnixMilli() }
	cert := func(c certadmin.Certificate) []Finding { return []Finding{judgeCertificate(c, now)} }
	clocks := func(offset time.Duration, status string) []Finding {
		return judgeClocks([]client.Node{{Name: "a", Status: "up", RTTMillis: 1}, {Name: "b", Status: status, RTTMillis: 1, ClockOffsetMillis: offset.Milliseconds()}})
	}
	silent := backhaul.Peer{Name: "w", Endpoint: netip.MustParseAddrPort("192.0.2.1:51820")}
	connected := backhaul.Peer{Name: "w", LastHandshake: now.Add(-time.Second)}
	path := func(peers []backhaul.Peer, reaches ...reach) []Finding { return judgeBackhaul(peers, reaches, now) }

	for _, c := range []struct {
		got           []Finding
		verdict, text string
	}{
		{cert(certadmin.Certificate{Source: "import", Expires: days(-1)}), Fail, "cert import"},
		{cert(certadmin.Certificate{Source: "import", Expires: days(5)}), Warn, "expires on 2030-01-06"},
		{cert(certadmin.Certificate{Source: "acme", Expires: days(5), Overdue: days(4)}), OK, "good until"},
		{cert(certadmin.Certificate{Source: "import", Expires: days(50), Overdue: days(36), ChainError: "it lacks"}), Fail, "every intermediate"},
		{cert(certadmin.Certificate{Source: "import", Expires: days(50), Overdue: days(36), ChainError: "it ends", UnknownRoot: true}), Warn, "its root"},
		{cert(certadmin.Certificate{Source: "mesh", LastError: "rate limited"}), Warn, "rate limited"},
		{[]Finding{judgeDomain("sbx.example.co.uk")}, Warn, "every name under example.co.uk"},
		{[]Finding{judgeDomain("github.io")}, OK, "is a public suffix"},
		{clocks(-time.Hour, "up"), Fail, "b is 1h0m0s behind"},
		{clocks(5*time.Second, "up"), Warn, "b is 5s ahead"},
		{clocks(time.Hour, "down"), OK, "within 0s"},
		{[]Finding{judgeDescriptors("edge", 1000, 1024)}, Fail, "LimitNOFILE"},
		{[]Finding{judgeDescriptors("edge", 10, 1024)}, Warn, "512 streams"},
		{[]Finding{judgeDescriptors("node", 10, 1024)}, OK, "10 of 1024"},
		{path([]backhaul.Peer{silent}), Fail, "open UDP port 51820"},
		{path([]backhaul.Peer{silent}, reach{Worker: "w", Err: "timeout"}), Fail, "no WireGuard handshake"},
		{path([]backhaul.Peer{connected}, reach{Worker: "w", Err: "refused"}), Fail, "forwarder of w does not answer"},
		{path([]backhaul.Peer{connected}), OK, "1s ago"},
		{path(nil, reach{Worker: "w"}), OK, "forwarder of w"},
		{judgeMTU(1420, []reach{{Worker: "w", Stalls: true}}), Fail, "full ones are lost"},
		{judgeMTU(1392, nil), OK, "1392"},
	} {
		if len(c.got) != 1 {
			t.Errorf("want one finding with %q, got %+v", c.text, c.got)
			continue
		}
		if f := c.got[0]; f.Verdict != c.verdict || !strings.Contains(f.Detail+f.Fix, c.text) || (f.Fix == "") != (f.Verdict == OK) {
			t.Errorf("got %+v, want %s with %q", f, c.verdict, c.text)
		}
	}
}

func TestHealthyFleetTakesOneLine(t *testing.T) {
	var e exam
	fault := fail("gossip", "x is down", "start it")
	e.noteEach(append(slices.Repeat([]Finding{ok("gossip", "fine")}, 1000), fault))
	if want := []Finding{ok("gossip", "1000 are in order"), fault}; !slices.Equal(e.findings, want) {
		t.Errorf("got %v", e.findings)
	}
}
