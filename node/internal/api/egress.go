package api

import (
	"net"
	"net/http"
	"net/netip"
	"strconv"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/node/internal/dryrun"
)

func parseDestination(to string) (dryrun.Destination, error) {
	host, port, _ := net.SplitHostPort(to) // an error leaves the port empty
	number, err := strconv.ParseUint(port, 10, 16)
	d := dryrun.Destination{Port: uint16(number)}
	d.Addr, _ = netip.ParseAddr(host)
	d.Name, _ = policy.Name(host)
	if err != nil || d.Port == 0 || d.Name == "" && !d.Addr.IsValid() {
		return d, invalid("to", "must be a host and a port, such as pypi.org:443, 198.51.100.7:5432 or [2001:db8::1]:22")
	}
	return d, nil
}

// explainEgress says what would become of one connection of a sandbox.
func (s *Server) explainEgress(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	to, err := parseDestination(r.URL.Query().Get("to"))
	if err != nil {
		return err
	}
	from, err := s.reader.Sandbox(id)
	if err == nil && !callerOf(r).sees(from.Project) {
		err = catalog.ErrNotFound
	}
	if err != nil {
		return named(err, "sandbox", id)
	}
	verdict, err := dryrun.Judge(s.reader, from, to)
	if err == nil {
		WriteJSON(w, http.StatusOK, verdict)
	}
	return err
}
