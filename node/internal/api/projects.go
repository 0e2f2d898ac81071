package api

import (
	"encoding/json"
	"net/http"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

var projectSchema = schema[catalog.Project]{
	"name":          func(p *catalog.Project, v json.RawMessage) error { return sameKey(p.Name, v) },
	"prefix":        func(p *catalog.Project, v json.RawMessage) error { return text(&p.Prefix, v) },
	"workers":       func(p *catalog.Project, v json.RawMessage) error { return texts(&p.Workers, v) },
	"hosts":         func(p *catalog.Project, v json.RawMessage) error { return texts(&p.Hosts, v) },
	"max_sandboxes": func(p *catalog.Project, v json.RawMessage) error { return integer(&p.MaxSandboxes, v) },
	"allow_public": func(p *catalog.Project, v json.RawMessage) error {
		if string(v) == "null" {
			v = json.RawMessage("true")
		}
		return boolean(&p.AllowPublic, v)
	},
	"jwt_keys":  func(p *catalog.Project, v json.RawMessage) error { return document(&p.JWTKeys, v, '{', "a JWK set") },
	"login_url": func(p *catalog.Project, v json.RawMessage) error { return text(&p.LoginURL, v) },
	"egress":    func(p *catalog.Project, v json.RawMessage) error { return document(&p.Egress, v, '{', wantPolicy) },
	"pending":   ignore[catalog.Project], "unreachable": ignore[catalog.Project],
}

type projectJSON struct {
	client.Project
	client.Spread
}

func renderProject(p catalog.Project) client.Project {
	var egress *client.Egress
	_ = json.Unmarshal([]byte(p.Egress), &egress) // it is a policy, or empty
	return client.Project{
		Egress: egress,
		Name:   p.Name, Prefix: p.Prefix, Workers: orEmpty(p.Workers), Hosts: orEmpty(p.Hosts),
		MaxSandboxes: p.MaxSandboxes, AllowPublic: &p.AllowPublic, JWTKeys: json.RawMessage(p.JWTKeys), LoginURL: p.LoginURL,
	}
}

type projectPage struct {
	Projects []client.Project `json:"projects"`
	Next     string           `json:"next"`
}

func (s *Server) listProjects(r *http.Request) (projectPage, error) {
	page := projectPage{Projects: []client.Project{}}
	limit, err := pageSize(r.URL.Query())
	if err != nil {
		return page, err
	}
	stored, more, err := s.reader.Projects(r.URL.Query().Get("after"), limit)
	if more {
		page.Next = stored[len(stored)-1].Name
	}
	for _, p := range stored {
		page.Projects = append(page.Projects, renderProject(p))
	}
	return page, err
}

func (s *Server) getProject(w http.ResponseWriter, r *http.Request) error {
	p, err := s.reader.Project(dnsName(r))
	if err != nil {
		return named(err, "project", dnsName(r))
	}
	WriteJSON(w, http.StatusOK, renderProject(p))
	return nil
}

func (s *Server) writeProject(w http.ResponseWriter, r *http.Request) error {
	p, write, err := rewrite(s.publisher, w, r, blank(catalog.NewProject(dnsName(r))), projectSchema, (*catalog.Tx).Project, (*catalog.Tx).PutProject)
	if err != nil {
		return named(err, "project", dnsName(r))
	}
	status, spread := s.publisher.spread(r, write)
	WriteJSON(w, status, projectJSON{renderProject(p), spread})
	return nil
}

func (s *Server) deleteProject(w http.ResponseWriter, r *http.Request) error {
	return s.publisher.remove(w, r, "project", dnsName(r), (*catalog.Tx).DeleteProject)
}
