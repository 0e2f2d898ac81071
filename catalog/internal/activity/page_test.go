package activity

import (
	"reflect"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func samplePage(key identity.Key) Page {
	stamp := row.Stamp{Clock: 1 << 56, Origin: vector.Origin{7}, Number: 9}
	return Page{Origin: vector.Origin(key[:]), Number: 1, Version: 2, Entries: []Entry{
		{Sandbox: "web", Life: stamp, LastActive: 900, Changed: 1000, Idle: Mark{3, stamp, 950, true}},
		{Sandbox: "db", Life: stamp, Changed: 500, EgressIn: 3, EgressOut: 4, Wake: Mark{1, stamp, 500, false}},
	}}
}

func TestPageSurvivesTheWireAndNamesItsAuthor(t *testing.T) {
	key := identity.NewPrivateKey()
	author := identity.Member{Key: key.Public(), Grant: identity.Grant{Roles: identity.Edge}}
	page := samplePage(author.Key)
	got, err := Parse(page.sign(key))
	if err != nil || !reflect.DeepEqual(got.Page, page) {
		t.Fatalf("Parse = %+v, %v; want %+v", got, err, page)
	}
	if err := got.Verify(author); err != nil {
		t.Error(err)
	}

	thief := identity.NewPrivateKey()
	forged, _ := Parse(page.sign(thief))
	if forged.Verify(author) == nil || forged.Verify(identity.Member{Key: thief.Public()}) == nil {
		t.Error("a page passed under another node's origin")
	}
	page.Counter, page.Entries = 1, nil
	if totals, _ := Parse(page.sign(key)); totals.Verify(author) == nil {
		t.Error("an edge's totals were taken")
	}
	page.Counter = holderCounter("w1")
	holders, _ := Parse(page.sign(key))
	if err := holders.Verify(author); err != nil {
		t.Error(err)
	}
	author.Roles, author.ReadOnly = identity.Worker, true
	if holders.Verify(author) == nil {
		t.Error("a read-only worker vouched for a holder")
	}
}

func TestNewerFormatIsRefusedByName(t *testing.T) {
	key := identity.NewPrivateKey()
	page := samplePage(key.Public())
	data := page.sign(key)
	data[0]++
	if _, err := Parse(data); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("Parse: %v", err)
	}
}

func FuzzParse(f *testing.F) {
	key := identity.NewPrivateKey()
	page := samplePage(key.Public())
	f.Add(page.sign(key))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := Parse(data)
		if err != nil {
			return
		}
		for _, e := range got.Entries {
			if stored := decodeMark(e.Idle.encode()); stored != e.Idle || decodeLife(string(lifeKey(e.Life))) != e.Life {
				t.Errorf("%+v does not survive storage", e)
			}
		}
	})
}
