package doctor

import (
	"time"

	"github.com/sandmesh/sandmesh/edge/certadmin"
)

func (e *exam) checkCertificates() {
	if ready, _ := e.reader.Ready(); !ready {
		return // the node's own finding says why
	}
	list, err := certadmin.Certificates{Self: e.Self, Reader: e.reader}.List()
	if err != nil {
		e.note(fail("certificate", err.Error(), "see `sandmesh cert ls`"))
	}
	var findings []Finding
	for _, cert := range list {
		if !cert.Unused {
			findings = append(findings, judgeCertificate(cert, e.Now))
		}
	}
	e.noteEach(findings)
}

func judgeCertificate(cert certadmin.Certificate, now time.Time) Finding {
	const check, chainFix = "certificate", "import it again with every intermediate, and for a private CA with its root too"
	fix := "see `sandmesh cert ls`, and try `sandmesh cert renew`"
	if cert.Source == "import" {
		fix = "bring a new one with `sandmesh cert import`"
	}
	expires := time.UnixMilli(cert.Expires)
	when := expires.UTC().Format(time.DateOnly)
	switch {
	case cert.Source != "mesh" && cert.Expires != 0 && !now.Before(expires):
		return fail(check, cert.Name+" expired on "+when, fix)
	case cert.ChainError != "" && !cert.UnknownRoot:
		return fail(check, cert.Name+": "+cert.ChainError, chainFix)
	case cert.LastError != "":
		return warn(check, cert.Name+": the last order failed: "+cert.LastError, fix)
	case cert.Source == "mesh" || cert.Expires == 0:
		return ok(check, "%s is from the mesh's own CA and renews itself; clients must trust ca.pem", cert.Name)
	case cert.Overdue <= now.UnixMilli():
		return warn(check, cert.Name+" expires on "+when, fix)
	case cert.UnknownRoot:
		return warn(check, cert.Name+": "+cert.ChainError, chainFix)
	}
	return ok(check, "%s is good until %s", cert.Name, when)
}
