package activity

import (
	"reflect"
	"testing"

	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// The file holds a node's key, and a page with egress counts that it signed.
func TestARecordedPageStillReads(t *testing.T) {
	signer := identity.NewPrivateKey()
	key, page := signer.Public(), samplePage(signer.Public())
	data := fixture.Bytes(t, "testdata/page-1.hex", append(key[:], page.sign(signer)...))

	author := identity.Member{Key: identity.Key(data), Grant: identity.Grant{Roles: identity.Edge}}
	got, err := Parse(data[len(key):])
	if err != nil || !reflect.DeepEqual(got.Page, samplePage(author.Key)) {
		t.Fatalf("Parse = %+v, %v", got, err)
	}
	if err := got.Verify(author); err != nil {
		t.Error(err)
	}
}
