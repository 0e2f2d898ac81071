package catalog

import (
	"testing"
	"time"
)

func TestALinkToAllPortsWaitsForTheLevel(t *testing.T) {
	ams, sjc := pair(t)
	ams.link(someHash, time.Hour)
	_, err := ams.trySQL(`UPDATE links SET port = 0`)
	wantHeldUpBy(t, err)

	ams.ok(ams.RaiseLevel(t.Context()))
	ams.sql(`UPDATE links SET port = 0`)
	converge(ams, sjc)
	if l := must(sjc.Reader().Link(someHash)); l.Port != AllPorts {
		t.Errorf("the link is to port %d", l.Port)
	}
	_, err = ams.Update(t.Context(), func(tx *Tx) error {
		return tx.PutLink(Link{TokenSHA256: someHash, Sandbox: "web", Port: 1 << 16, Expires: ams.cfg.Now().Add(time.Hour)})
	})
	if err == nil {
		t.Error("a port out of range was taken")
	}
}
