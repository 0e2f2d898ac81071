package dashboard

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// maxSearch bounds the text of the search box, and so the work for each row.
const maxSearch = 512

// A search is what the search box asks for. A row must satisfy all of it.
type search struct {
	worker, project string
	labels          []string // a key, or key=value
	parts           []string // of the id
	host            string   // of a pasted URL
}

// word is a run of anything but spaces, which it may have between double quotes.
var word = regexp.MustCompile(`(?:[^\s"]|"[^"]*"?)+`)

// parseSearch reads the search box. A bare word is a part of the id; with spaced, one that follows KEY=VALUE continues that value.
func parseSearch(text string, spaced bool) (s search) {
	inValue := false
	for _, w := range word.FindAllString(text, -1) {
		w = strings.ReplaceAll(w, `"`, "")
		prefix, rest, _ := strings.Cut(w, ":")
		continues := inValue && spaced
		inValue = false
		switch {
		case prefix == "worker":
			s.worker = rest
		case prefix == "project":
			s.project = rest
		case prefix == "label":
			s.labels, inValue = append(s.labels, rest), strings.Contains(rest, "=")
		case strings.HasPrefix(rest, "//") && !strings.Contains(prefix, "="):
			s.host = hostOf(w)
		case strings.Contains(w, "="):
			s.labels, inValue = append(s.labels, w), true
		case continues:
			s.labels[len(s.labels)-1] += " " + w
			inValue = true
		case strings.Contains(w, "."): // which no id has
			s.host = hostOf("//" + w)
		default:
			s.parts = append(s.parts, strings.ToLower(w))
		}
	}
	return s
}

// hostOf never returns "", which would ask for nothing.
func hostOf(text string) string {
	if u, err := url.Parse(text); err == nil && len(u.Hostname()) > 1 {
		return strings.ToLower(strings.TrimSuffix(u.Hostname(), "."))
	}
	return text
}

// query puts a search in the catalog's terms.
func (s search) query(r *catalog.Reader) (q catalog.Query, err error) {
	q.Worker, q.Project = s.worker, s.project
	var ids []string
	if s.host != "" {
		if ids, err = behind(r, s.host); len(ids) == 1 {
			q.Search = ids[0]
		}
	} else if len(s.parts) > 0 {
		q.Search = s.parts[0]
	}
	if s.host != "" || len(s.parts) > 1 || len(s.labels) > 0 {
		q.Where = func(id, labels string) bool {
			_, listed := slices.BinarySearch(ids, id)
			return (s.host == "" || listed) &&
				!slices.ContainsFunc(s.parts, func(part string) bool { return !strings.Contains(id, part) }) &&
				!slices.ContainsFunc(s.labels, func(label string) bool { return !catalog.HasLabel(labels, label) })
		}
	}
	return q, err
}

var portPrefix = regexp.MustCompile(`^\d+-`)

// behind lists, in order, the sandboxes that a host name may lead to: as a custom host, or by an id, an app or a link.
func behind(r *catalog.Reader, host string) (ids []string, err error) {
	label, _, _ := strings.Cut(host, ".")
	names := []string{portPrefix.ReplaceAllString(label, ""), label}
	switch custom, err := r.Host(host); {
	case err == nil:
		names = []string{custom.Sandbox + custom.App} // it has one of them
	case !errors.Is(err, catalog.ErrNotFound):
		return nil, err
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == "" }) {
		replicas, err := r.Replicas(name)
		if err != nil {
			return nil, err
		}
		for _, replica := range replicas {
			ids = append(ids, replica.ID)
		}
		hash := sha256.Sum256([]byte(name))
		if link, err := r.Link(hex.EncodeToString(hash[:])); err == nil {
			ids = append(ids, link.Sandbox)
		}
		ids = append(ids, name)
	}
	slices.Sort(ids)
	return slices.DeleteFunc(slices.Compact(ids), func(id string) bool {
		_, err := r.Row(id)
		return err != nil
	}), nil
}
