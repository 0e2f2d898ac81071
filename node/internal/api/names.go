package api

import (
	"encoding/json"
	"net/http"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

var domainSchema = schema[catalog.Domain]{
	"name":    func(d *catalog.Domain, v json.RawMessage) error { return sameKey(d.Name, v) },
	"dialect": func(d *catalog.Domain, v json.RawMessage) error { return text(&d.Dialect, v) },
	"origins": func(d *catalog.Domain, v json.RawMessage) error { return texts(&d.Origins, v) },
	"project": func(d *catalog.Domain, v json.RawMessage) error { return text(&d.Project, v) },
	"pending": ignore[catalog.Domain], "unreachable": ignore[catalog.Domain],
}

var hostSchema = schema[catalog.Host]{
	"name":    func(h *catalog.Host, v json.RawMessage) error { return sameKey(h.Name, v) },
	"sandbox": func(h *catalog.Host, v json.RawMessage) error { return text(&h.Sandbox, v) },
	"app":     func(h *catalog.Host, v json.RawMessage) error { return text(&h.App, v) },
	"port":    func(h *catalog.Host, v json.RawMessage) error { return port(&h.Port, v) },
	"domain":  func(h *catalog.Host, v json.RawMessage) error { return text(&h.Domain, v) },
	"project": func(h *catalog.Host, v json.RawMessage) error { return text(&h.Project, v) },
	"pending": ignore[catalog.Host], "unreachable": ignore[catalog.Host],
}

type domainJSON struct {
	client.Domain
	client.Spread
}

type hostJSON struct {
	client.Host
	client.Spread
}

func renderDomain(d catalog.Domain) client.Domain {
	return client.Domain{Name: d.Name, Dialect: d.Dialect, Origins: orEmpty(d.Origins), Project: d.Project}
}

func renderHost(h catalog.Host) client.Host {
	return client.Host{Name: h.Name, Sandbox: h.Sandbox, App: h.App, Port: int(h.Port), Domain: h.Domain, Project: h.Project}
}

// dnsName is the name in the path, spelled as the catalog and the edges do.
func dnsName(r *http.Request) string {
	return strings.ToLower(strings.TrimSuffix(r.PathValue("name"), "."))
}

// rewrite serves the writing half of a PUT, which starts from what fresh returns, or a PATCH,
// which starts from the stored row. It returns the row as it was stored.
func rewrite[T any](p *publisher, w http.ResponseWriter, r *http.Request, fresh func(*catalog.Tx) T, columns schema[T],
	get func(*catalog.Tx, string) (T, error), put func(*catalog.Tx, T) error,
) (stored T, write catalog.Result, err error) {
	fields, err := readObject(w, r)
	if err != nil {
		return stored, write, err
	}
	write, err = p.Update(r.Context(), func(tx *catalog.Tx) (err error) {
		next := fresh(tx)
		if r.Method == http.MethodPatch {
			if next, err = get(tx, dnsName(r)); err != nil {
				return err
			}
		}
		if err := columns.apply(&next, fields); err != nil {
			return err
		}
		if err := put(tx, next); err != nil {
			return err
		}
		stored, err = get(tx, dnsName(r))
		return err
	})
	return stored, write, err
}

// blank is the start of a PUT that keeps nothing.
func blank[T any](row T) func(*catalog.Tx) T { return func(*catalog.Tx) T { return row } }

func (s *Server) listDomains(*http.Request) (map[string][]client.Domain, error) {
	stored, err := s.reader.Domains()
	domains := []client.Domain{}
	for _, d := range stored {
		domains = append(domains, renderDomain(d))
	}
	return map[string][]client.Domain{"domains": domains}, err
}

// findDomain finds a domain by name. The empty name is the mesh's first.
func findDomain(reader *catalog.Reader, name string) (catalog.Domain, error) {
	domains, err := reader.Domains()
	if err != nil {
		return catalog.Domain{}, err
	}
	for _, d := range domains {
		if d.Name == name || name == "" {
			return d, nil
		}
	}
	return catalog.Domain{}, named(catalog.ErrNotFound, "domain", name)
}

func (s *Server) getDomain(w http.ResponseWriter, r *http.Request) error {
	d, err := findDomain(s.reader, dnsName(r))
	if err != nil {
		return err
	}
	WriteJSON(w, http.StatusOK, renderDomain(d))
	return nil
}

func (s *Server) writeDomain(w http.ResponseWriter, r *http.Request) error {
	keepingProject := func(tx *catalog.Tx) catalog.Domain {
		old, _ := tx.Domain(dnsName(r)) // a new domain is shared
		return catalog.Domain{Name: dnsName(r), Project: old.Project}
	}
	d, write, err := rewrite(s.publisher, w, r, keepingProject, domainSchema, (*catalog.Tx).Domain, (*catalog.Tx).PutDomain)
	if err != nil {
		return named(err, "domain", dnsName(r))
	}
	status, spread := s.publisher.spread(r, write)
	WriteJSON(w, status, domainJSON{renderDomain(d), spread})
	return nil
}

func (s *Server) deleteDomain(w http.ResponseWriter, r *http.Request) error {
	switch r.URL.Query().Get("force") {
	case "true":
		return s.publisher.remove(w, r, "domain", dnsName(r), (*catalog.Tx).ForceDeleteDomain)
	case "false", "":
		return s.publisher.remove(w, r, "domain", dnsName(r), (*catalog.Tx).DeleteDomain)
	}
	return invalid("force", "must be true or false")
}

type hostPage struct {
	Hosts []client.Host `json:"hosts"`
	Next  string        `json:"next"`
}

func (s *Server) listHosts(r *http.Request) (hostPage, error) {
	project, err := callerOf(r).narrow(r)
	if err != nil {
		return hostPage{}, err
	}
	filter, args := inProject(project)
	rows, next, err := selectPage(s.Store, r, `SELECT name, sandbox, app, port, domain, project FROM hosts WHERE `+filter+`name > ? ORDER BY name LIMIT ?`, args...)
	hosts := []client.Host{}
	for _, c := range rows {
		hosts = append(hosts, client.Host{Name: c.text(0), Sandbox: c.text(1), App: c.text(2), Port: int(c.integer(3)), Domain: c.text(4), Project: c.text(5)})
	}
	return hostPage{hosts, next}, err
}

func (s *Server) getHost(w http.ResponseWriter, r *http.Request) error {
	h, err := s.reader.Host(dnsName(r))
	if err == nil && !callerOf(r).sees(h.Project) {
		err = catalog.ErrNotFound
	}
	if err != nil {
		return named(err, "host", dnsName(r))
	}
	WriteJSON(w, http.StatusOK, renderHost(h))
	return nil
}

func (s *Server) writeHost(w http.ResponseWriter, r *http.Request) error {
	who := callerOf(r)
	h, write, err := rewrite(s.publisher, w, r, blank(catalog.Host{Name: dnsName(r)}), hostSchema, who.host, who.putHost)
	if err != nil {
		return named(err, "host", dnsName(r))
	}
	status, spread := s.publisher.spread(r, write)
	WriteJSON(w, status, hostJSON{renderHost(h), spread})
	return nil
}

func (s *Server) deleteHost(w http.ResponseWriter, r *http.Request) error {
	return s.publisher.remove(w, r, "host", dnsName(r), callerOf(r).deleteHost)
}
