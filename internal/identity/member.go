package identity

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"time"
)

// A Grant is what a control node signs into a certificate.
type Grant struct {
	Name      string
	Roles     Roles
	ReadOnly  bool          // may not write routes
	Confined  bool          // is ReadOnly, but a writer makes the writes of its own sandboxes for it
	Project   string        // the only one that a confined worker writes in; may be empty
	Ephemeral time.Duration // removed once dead this long; 0 is never
}

// A Member is a node whose certificate checked out. It may have been removed since.
type Member struct {
	Grant
	Key  Key
	Cert []byte // DER
}

// A grant travels as the certificate's one URI, where openssl can show it:
//
//	sandmesh:1?ephemeral=0s&read_only=false&roles=edge%2Cworker
//
// The name is the subject's common name. A confined worker's has confined=true beside
// read_only=true, so a build that does not know the term takes it for a read-only member.
const (
	grantScheme  = "sandmesh"
	grantVersion = "1"
)

func (g Grant) uri() *url.URL {
	terms := url.Values{
		"roles":     {g.Roles.String()},
		"read_only": {strconv.FormatBool(g.ReadOnly || g.Confined)},
		"ephemeral": {g.Ephemeral.String()},
	}
	if g.Confined {
		terms.Set("confined", "true")
	}
	if g.Project != "" {
		terms.Set("project", g.Project)
	}
	return &url.URL{Scheme: grantScheme, Opaque: grantVersion, RawQuery: terms.Encode()}
}

func grantOf(cert *x509.Certificate) (Grant, error) {
	if len(cert.URIs) != 1 || cert.URIs[0].Scheme != grantScheme {
		return Grant{}, errors.New("it grants no roles")
	}
	uri := cert.URIs[0]
	if uri.Opaque != grantVersion {
		return Grant{}, fmt.Errorf("it has format %s and this build reads %s: upgrade sandmesh", uri.Opaque, grantVersion)
	}
	terms := uri.Query()
	roles, errRoles := ParseRoles(terms.Get("roles"))
	readOnly, errReadOnly := strconv.ParseBool(terms.Get("read_only"))
	ephemeral, errEphemeral := time.ParseDuration(terms.Get("ephemeral"))
	if err := errors.Join(errRoles, errReadOnly, errEphemeral); err != nil {
		return Grant{}, err
	}
	confined := readOnly && terms.Get("confined") == "true"
	return Grant{Name: cert.Subject.CommonName, Roles: roles, ReadOnly: readOnly, Confined: confined, Project: terms.Get("project"), Ephemeral: ephemeral}, nil
}

// IsConfined reads that one term from a certificate that has been checked before, without the cost of parsing it.
// Terms are sorted, so it comes first, and no name holds these characters.
func IsConfined(der []byte) bool {
	return bytes.Contains(der, []byte(grantScheme+":"+grantVersion+"?confined=true&"))
}
