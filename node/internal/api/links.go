package api

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// linkRules is what a domain's dialect demands of links.
type linkRules struct {
	tokenLength        int // in characters of five bits
	defaultTTL, maxTTL time.Duration
	reserved           []uint16 // ports that take no link
}

func rulesOf(d catalog.Domain) linkRules {
	if d.Dialect == "daytona" {
		return linkRules{16, time.Minute, 24 * time.Hour, []uint16{2280, 22222, 33333}}
	}
	return linkRules{26, defaultLinkTTL, maxLinkTTL, nil}
}

// A linkRequest makes a link, or with only its lifetime, extends one.
type linkRequest struct {
	sandbox string
	port    *uint16 // 0 is all
	label   string
	ttl     *int64 // seconds
	expires *int64 // Unix milliseconds
}

func setTTL(l *linkRequest, v json.RawMessage) error {
	return decode(&l.ttl, v, "a whole number of seconds")
}

func setExpires(l *linkRequest, v json.RawMessage) error {
	return decode(&l.expires, v, "a time in Unix milliseconds")
}

var (
	extendLinkSchema = schema[linkRequest]{"ttl": setTTL, "expires": setExpires}
	newLinkSchema    = schema[linkRequest]{
		"ttl": setTTL, "expires": setExpires,
		"sandbox": func(l *linkRequest, v json.RawMessage) error { return text(&l.sandbox, v) },
		"port": func(l *linkRequest, v json.RawMessage) error {
			return decode(&l.port, v, "a number from 1 to 65535, or 0 for all")
		},
		"label": func(l *linkRequest, v json.RawMessage) error { return text(&l.label, v) },
	}
)

func readLinkRequest(w http.ResponseWriter, r *http.Request, allowed schema[linkRequest]) (req linkRequest, err error) {
	fields, err := readObject(w, r)
	if err == nil {
		err = allowed.apply(&req, fields)
	}
	return req, err
}

// expiry says when the requested link ends.
func (l linkRequest) expiry(now time.Time, rules linkRules) (time.Time, error) {
	maxSeconds := int64(rules.maxTTL / time.Second)
	switch {
	case l.ttl != nil && l.expires != nil:
		return time.Time{}, invalid("ttl", "give either ttl or expires, not both")
	case l.ttl != nil:
		if *l.ttl < 1 || *l.ttl > maxSeconds {
			return time.Time{}, invalid("ttl", "must be 1 to %d seconds under this sandbox's domain", maxSeconds)
		}
		return now.Add(time.Duration(*l.ttl) * time.Second), nil
	case l.expires != nil:
		if *l.expires <= now.UnixMilli() || *l.expires > now.Add(rules.maxTTL).UnixMilli() {
			return time.Time{}, invalid("expires", "must be in Unix milliseconds, and within %d seconds after now (%d)", maxSeconds, now.UnixMilli())
		}
		return time.UnixMilli(*l.expires), nil
	}
	return now.Add(rules.defaultTTL), nil
}

type linkJSON struct {
	client.Link
	client.Spread
}

func renderLink(l catalog.Link) client.Link {
	return client.Link{TokenSHA256: l.TokenSHA256, Sandbox: l.Sandbox, Port: int(l.Port), Expires: l.Expires.UnixMilli(), Label: l.Label}
}

// sandboxAndDomain finds what a link leads to.
func (s *Server) sandboxAndDomain(who caller, id string) (*catalog.Sandbox, catalog.Domain, error) {
	sandbox, err := s.reader.Sandbox(id)
	if err == nil && !who.sees(sandbox.Project) {
		err = catalog.ErrNotFound
	}
	if err != nil {
		return nil, catalog.Domain{}, named(err, "sandbox", id)
	}
	domain, err := findDomain(s.reader, sandbox.Access.Domain)
	return sandbox, domain, err
}

// firstPort is the one that the URLs of a link to all ports name. A sandbox that lists none may still have all_ports.
func firstPort(sandbox *catalog.Sandbox) uint16 {
	if len(sandbox.Access.Ports) == 0 {
		return 80
	}
	return sandbox.Access.Ports[0].Port
}

func (s *Server) createLink(w http.ResponseWriter, r *http.Request) error {
	req, err := readLinkRequest(w, r, newLinkSchema)
	switch {
	case err != nil:
		return err
	case req.sandbox == "":
		return invalid("sandbox", "is required")
	case req.port == nil:
		return invalid("port", "must be a number from 1 to 65535, or 0 for all")
	}
	audit(r, "sandbox", req.sandbox)
	who := callerOf(r)
	sandbox, domain, err := s.sandboxAndDomain(who, req.sandbox)
	if err != nil {
		return err
	}
	rules := rulesOf(domain)
	shown := *req.port // in the URLs
	if shown == catalog.AllPorts {
		shown = firstPort(sandbox)
	}
	if _, ok := sandbox.Port(shown); !ok {
		return invalid("port", "sandbox %q does not publish %d: add it to its ports first", sandbox.ID, shown)
	}
	if slices.Contains(rules.reserved, *req.port) {
		return invalid("port", "%d takes no link in the %s dialect: use the sandbox's token", shown, domain.Dialect)
	}
	expires, err := req.expiry(s.Now(), rules)
	if err != nil {
		return err
	}

	token := strings.ToLower(rand.Text()[:rules.tokenLength]) // it goes into host names
	link := catalog.Link{TokenSHA256: sha256Hex(token), Sandbox: sandbox.ID, Port: int64(*req.port), Label: req.label, Expires: expires}
	answer := client.NewLink{Link: renderLink(link), Token: token}
	if answer.URL, err = s.reader.URL(domain, sandbox.ID, shown); err != nil {
		return err
	}
	answer.URL += "/?sandmesh_token=" + token
	if answer.HostURL, err = s.reader.URL(domain, token, shown); err != nil {
		return err
	}
	write, err := s.publisher.Update(r.Context(), func(tx *catalog.Tx) error {
		if _, err := who.visible(tx.Sandbox(link.Sandbox)); errors.Is(err, catalog.ErrNotFound) { // the id may have changed hands meanwhile
			return err
		}
		return tx.PutLink(link)
	})
	if err != nil {
		return named(err, "sandbox", sandbox.ID)
	}
	var status int
	status, answer.Spread = s.publisher.spread(r, write)
	WriteJSON(w, status, answer)
	return nil
}

func (s *Server) extendLink(w http.ResponseWriter, r *http.Request) error {
	req, err := readLinkRequest(w, r, extendLinkSchema)
	if err != nil {
		return err
	}
	hash := r.PathValue("token_sha256")
	who := callerOf(r)
	link, err := s.readLink(who, hash)
	if err != nil {
		return named(err, "link", hash)
	}
	_, domain, err := s.sandboxAndDomain(who, link.Sandbox)
	if err != nil {
		return err
	}
	expires, err := req.expiry(s.Now(), rulesOf(domain))
	if err != nil {
		return err
	}
	write, err := s.publisher.Update(r.Context(), func(tx *catalog.Tx) (err error) {
		// Read again, so that a link revoked meanwhile is not brought back.
		if link, err = who.visibleLink(tx, hash); err != nil {
			return err
		}
		link.Expires = expires
		return tx.PutLink(link)
	})
	if err != nil {
		return named(err, "link", hash)
	}
	status, spread := s.publisher.spread(r, write)
	WriteJSON(w, status, linkJSON{renderLink(link), spread})
	return nil
}

func (s *Server) deleteLink(w http.ResponseWriter, r *http.Request) error {
	return s.publisher.remove(w, r, "link", r.PathValue("token_sha256"), callerOf(r).deleteLink)
}

// readLink reads a link, unless it leads to another project's sandbox.
func (s *Server) readLink(who caller, hash string) (catalog.Link, error) {
	link, err := s.reader.Link(hash)
	if err != nil || who.project == "" {
		return link, err
	}
	sandbox, err := s.reader.Sandbox(link.Sandbox)
	if err == nil && (sandbox.Life != link.Life || !who.sees(sandbox.Project)) {
		err = catalog.ErrNotFound
	}
	return link, err
}

func (s *Server) getLink(w http.ResponseWriter, r *http.Request) error {
	hash := r.PathValue("token_sha256")
	link, err := s.readLink(callerOf(r), hash)
	if err != nil {
		return named(err, "link", hash)
	}
	WriteJSON(w, http.StatusOK, renderLink(link))
	return nil
}

type linkPage struct {
	Links []client.Link `json:"links"`
	Next  string        `json:"next"`
}

func (s *Server) listLinks(r *http.Request) (linkPage, error) {
	project, err := callerOf(r).narrow(r)
	if err != nil {
		return linkPage{}, err
	}
	filter, args := inProject(project)
	if project != "" {
		filter = "sandbox IN (SELECT id FROM sandboxes WHERE " + filter + "true) AND "
	}
	if sandbox := r.URL.Query().Get("sandbox"); sandbox != "" {
		filter, args = filter+"sandbox = ? AND", append(args, sandbox)
	}
	rows, next, err := selectPage(s.Store, r, `SELECT token_sha256, sandbox, port, expires, label FROM links
		WHERE `+filter+` token_sha256 > ? ORDER BY token_sha256 LIMIT ?`, args...)
	links := []client.Link{}
	for _, c := range rows {
		links = append(links, client.Link{TokenSHA256: c.text(0), Sandbox: c.text(1), Port: int(c.integer(2)), Expires: c.integer(3), Label: c.text(4)})
	}
	return linkPage{links, next}, err
}
