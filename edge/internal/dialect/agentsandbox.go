package dialect

import (
	"encoding/json"
	"net/http"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// agentSandbox stands in for the router of Kubernetes' agent-sandbox, in front of the rows that sandmesh-kube writes.
// That router dials whatever X-Sandbox-Pod-IP says. Here only the row says where a sandbox is.
type agentSandbox struct{ native }

func (agentSandbox) locate(label string, r *httpmsg.Request) (Address, bool) {
	if label != "" {
		return portAndName(label)
	}
	port, ok := parsePort(routingHeaderOr(r, "X-Sandbox-Port", "8888"))
	a := Address{
		Name:      routingHeader(r, "X-Sandbox-ID"),
		namespace: routingHeaderOr(r, "X-Sandbox-Namespace", "default"),
		Port:      port,
		Shared:    true,
	}
	return a, ok && isName(a.Name) && isName(a.namespace)
}

// routingHeaderOr has a default for a header that is absent. One that is repeated still names nothing.
func routingHeaderOr(r *httpmsg.Request, name, absent string) string {
	for value := range r.Header.Values(name) {
		if value != "" {
			return routingHeader(r, name)
		}
	}
	return absent
}

func (agentSandbox) Refuse(f Failure) (int, []byte) {
	body, _ := json.Marshal(map[string]string{"detail": f.Message}) // strings always marshal
	// The router has 502 for a sandbox that it cannot find. Clients retry that, so
	// they outlast the moment between a Sandbox's becoming ready and its row's arrival.
	if f.Code == "unknown_sandbox" {
		return http.StatusBadGateway, body
	}
	return f.Status, body
}
