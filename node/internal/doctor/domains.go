package doctor

import (
	"fmt"

	"golang.org/x/net/publicsuffix"
)

func (e *exam) checkDomains() {
	domains, _ := e.reader.Domains() // the node's own finding says why it cannot be read
	var findings []Finding
	for _, domain := range domains {
		findings = append(findings, judgeDomain(domain.Name))
	}
	e.noteEach(findings)
}

// judgeDomain says whether browsers keep the domain's sandboxes apart. The edge
// confines the cookies that an app sets, but never sees one that a page's script
// sets. Only a browser can refuse that, and it goes by the Public Suffix List.
func judgeDomain(domain string) Finding {
	const check = "domain"
	site, err := publicsuffix.EffectiveTLDPlusOne("sandbox." + domain)
	if err != nil || site == "sandbox."+domain {
		return ok(check, "%s is a public suffix, so browsers keep its sandboxes' cookies apart", domain)
	}
	return warn(check,
		fmt.Sprintf("%s is not on this build's copy of the Public Suffix List, so a sandbox's script can set cookies for every name under %s", domain, site),
		"submit it at https://publicsuffix.org/submit/, and serve nothing else under "+site)
}
