package identity

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func newNode(t *testing.T, ca *Authority, grant Grant) *Self {
	t.Helper()
	self, err := ca.Enrol(grant)
	if err != nil {
		t.Fatal(err)
	}
	return self
}

func newCA(t *testing.T) *Authority {
	t.Helper()
	ca, err := NewAuthority()
	if err != nil {
		t.Fatal(err)
	}
	return ca
}

func TestCertificateCarriesItsGrantWithinOneMesh(t *testing.T) {
	ca := newCA(t)
	grant := Grant{Name: "sjc-worker", Roles: Worker | Edge, ReadOnly: true, Ephemeral: time.Hour}
	node := newNode(t, ca, grant)
	member, err := ca.Mesh.Member(node.Cert)
	if err != nil || member.Grant != grant || member.Key != node.Public() {
		t.Fatalf("Member = %+v, %v; want %+v", member.Grant, err, grant)
	}
	if _, err := newCA(t).Mesh.Member(node.Cert); !errors.Is(err, ErrStranger) {
		t.Errorf("another mesh read the certificate: %v", err)
	}
	if !ca.Mesh.ID.OverlayPrefix().Contains(ca.Mesh.ID.Overlay(node.Key)) {
		t.Error("the overlay address lies outside the mesh's prefix")
	}
}

func TestSecretsFollowRolesThroughTheDataDirectory(t *testing.T) {
	ca := newCA(t)
	sealed := ca.vault.Seal("ca", []byte("secret"))
	for _, roles := range []Roles{Control, Edge, Worker} {
		dir := t.TempDir()
		if _, err := Load(dir); !errors.Is(err, ErrNotEnrolled) {
			t.Fatalf("Load of an empty directory: %v", err)
		}
		if err := newNode(t, ca, Grant{Name: "n", Roles: roles}).Save(dir); err != nil {
			t.Fatal(err)
		}
		self, err := Load(dir)
		if err != nil {
			t.Fatal(err)
		}
		if (self.Authority != nil) != (roles == Control) || (self.Vault != nil) != (roles != Worker) {
			t.Errorf("%s: authority %t, vault %t", roles, self.Authority != nil, self.Vault != nil)
		}
		if info, err := os.Stat(filepath.Join(dir, "node.key")); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("node.key: %v, %v", info, err)
		}
		if self.Vault == nil {
			continue
		}
		if secret, err := self.Vault.Open("ca", sealed); err != nil || !bytes.Equal(secret, []byte("secret")) {
			t.Errorf("%s opened %q, %v", roles, secret, err)
		}
		if _, err := self.Vault.Open("ssh", sealed); err == nil {
			t.Error("a sealed value opened under another name")
		}
	}
}

func TestSignatureServesOnePurpose(t *testing.T) {
	key, msg := NewPrivateKey(), []byte("row")
	sig := key.Sign("batch/1", msg)
	if !key.Public().Verify("batch/1", msg, sig) || key.Public().Verify("preamble/1", msg, sig) {
		t.Error("a signature must verify for its own purpose and no other")
	}
}

func TestHandshakes(t *testing.T) {
	ca := newCA(t)
	control := newNode(t, ca, Grant{Name: "c", Roles: Control})
	worker := newNode(t, ca, Grant{Name: "w", Roles: Worker})
	stranger := newNode(t, newCA(t), Grant{Name: "c", Roles: Control})
	anyone := func(Member) error { return nil }
	for _, tt := range []struct {
		name           string
		client, server *tls.Config
		ok             bool
	}{
		{"pinned key", control.PinnedTLS(worker.Key), worker.ServerTLS(anyone), true},
		{"another key than the pinned", control.PinnedTLS(control.Key), worker.ServerTLS(anyone), false},
		{"client of another mesh", stranger.PinnedTLS(worker.Key), worker.ServerTLS(anyone), false},
		{"server of another mesh", worker.ClientTLS(anyone), stranger.tlsConfig(), false},
		{"role refused", worker.ClientTLS(anyone), control.ServerTLS(isControl), false},
		{"join a control node", JoinTLS(ca.Mesh.ID), control.tlsConfig(), true},
		{"join a worker", JoinTLS(ca.Mesh.ID), worker.tlsConfig(), false},
		{"join another mesh", JoinTLS(ca.Mesh.ID), stranger.tlsConfig(), false},
	} {
		if err := handshake(t, tt.client, tt.server); (err == nil) != tt.ok {
			t.Errorf("%s: %v", tt.name, err)
		}
	}
}

func handshake(t *testing.T, client, server *tls.Config) error {
	t.Helper()
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	near, errDial := net.Dial("tcp", ln.Addr().String())
	far, errAccept := ln.Accept()
	if err := errors.Join(errDial, errAccept); err != nil {
		t.Fatal(err)
	}
	defer near.Close()
	defer far.Close()
	served := make(chan error)
	go func() { served <- tls.Server(far, server).Handshake() }()
	return errors.Join(tls.Client(near, client).Handshake(), <-served)
}

func TestAConfinedWorkerIsReadOnlyToABuildThatSkipsTheTerm(t *testing.T) {
	authority, err := NewAuthority()
	if err != nil {
		t.Fatal(err)
	}
	for _, grant := range []Grant{{Confined: true}, {ReadOnly: true}, {}} {
		grant.Name, grant.Roles = "w1", Worker
		self, err := authority.Enrol(grant)
		if err != nil {
			t.Fatal(err)
		}
		if self.Confined != grant.Confined || IsConfined(self.Cert) != grant.Confined || self.ReadOnly != (grant.ReadOnly || grant.Confined) {
			t.Errorf("%+v was read as %+v", grant, self.Grant)
		}
	}
}
