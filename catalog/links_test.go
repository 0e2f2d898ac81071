package catalog

import (
	"fmt"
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

func TestTheDeleteOfASandboxWithTooManyLinksLeavesThemToTheSweep(t *testing.T) {
	ams, _ := pair(t)
	const links = maxLinks + 1
	ams.update(func(tx *Tx) (err error) {
		for i := 0; i < links && err == nil; i++ {
			tx.txn().tables.linkCount = ownedCount{owner: "web"} // the first release did not count
			err = tx.PutLink(Link{TokenSHA256: fmt.Sprintf("%064x", i), Sandbox: "web", Port: 3000, Expires: time.Now().Add(time.Hour)})
		}
		return err
	})
	if result := ams.update(func(tx *Tx) error { return tx.DeleteSandbox("web") }); len(result.Stamps) != 1 {
		t.Errorf("the delete made %d writes", len(result.Stamps))
	}
	_, err := ams.Reader().Link(fmt.Sprintf("%064x", 0))
	wantError(t, err, ErrNotFound)
	if listed := ams.count(`SELECT count(*) FROM links`); listed != 0 {
		t.Errorf("%d links are listed", listed)
	}
	ams.ok(deleteLeftLinks(t.Context(), ams.Replica().tables))
	if deleted := ams.count(`SELECT count(*) FROM _rows WHERE tbl = 4 AND state = 1`); deleted != links {
		t.Errorf("%d of %d links are deleted", deleted, links)
	}
}
