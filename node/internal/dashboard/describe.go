package dashboard

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A sandbox is what the page shows of a row. Token hashes and SSH keys stay out.
type sandbox struct {
	ID      string `json:"id"`
	Project string `json:"project"`
	App     string `json:"app"`
	State   string `json:"state"`   // running, idle, paused or waking
	Problem string `json:"problem"` // why no request can reach it, as far as the catalog and gossip tell
	Worker  string `json:"worker"`
	Target  string `json:"target"`

	Ports     []port   `json:"ports"`
	AllowFrom []string `json:"allow_from"`
	Egress    string   `json:"egress"` // its policy, as JSON text
	Labels    []string `json:"labels"` // as key=value, since JavaScript would round a long number

	BytesIn    uint64 `json:"bytes_in"`
	BytesOut   uint64 `json:"bytes_out"`
	EgressIn   uint64 `json:"egress_in"`
	EgressOut  uint64 `json:"egress_out"`
	LastActive int64  `json:"last_active"` // Unix milliseconds, or 0
}

type port struct {
	Port     uint16           `json:"port"` // 0 stands for all others
	Protocol catalog.Protocol `json:"protocol"`
	Access   string           `json:"access"` // as an edge judges it: public, private or internal
	URL      string           `json:"url"`    // empty unless a browser can open it
}

func (d *Dashboard) describe(row catalog.SandboxRow) (sandbox, error) {
	r := d.config.Reader
	activity, errActivity := r.Activity(row.ID)
	if errors.Is(errActivity, catalog.ErrNotFound) {
		errActivity = nil
	}
	parsed, errRow := r.Sandbox(row.ID)
	domains, errDomains := r.Domains()
	routes, errRoutes := r.Routes(row)
	if err := errors.Join(errActivity, errRow, errDomains, errRoutes); err != nil {
		return sandbox{}, err
	}
	s := sandbox{
		ID: row.ID, Project: parsed.Project, App: row.App, State: stateOf(row, activity), Worker: row.Worker, Target: row.Target,
		Ports: []port{}, AllowFrom: []string{}, Egress: row.Egress, Labels: labelsOf(row.Labels), BytesIn: activity.BytesIn, BytesOut: activity.BytesOut,
		EgressIn: activity.EgressIn, EgressOut: activity.EgressOut,
	}
	if !activity.LastActive.IsZero() {
		s.LastActive = activity.LastActive.UnixMilli()
	}
	for _, network := range parsed.Access.AllowFrom {
		s.AllowFrom = append(s.AllowFrom, network.String())
	}

	project, err := r.Project(parsed.Project)
	at := slices.IndexFunc(domains, func(d catalog.Domain) bool { return d.Name == row.Domain || row.Domain == "" })
	switch {
	case errors.Is(err, catalog.ErrNotFound):
		s.Problem = "no such project"
		return s, nil
	case err != nil:
		return s, err
	case at < 0:
		s.Problem = "no such domain"
		return s, nil
	}
	ports := parsed.Access.Ports
	if others := parsed.Access.Others; others != nil {
		ports = append(slices.Clip(ports), *others)
	}
	for _, p := range ports {
		s.Ports = append(s.Ports, d.describePort(p, edge.IsPublic(p, &domains[at], project), routes))
	}
	s.Problem = d.problemOf(parsed)
	return s, nil
}

func stateOf(row catalog.SandboxRow, activity catalog.Activity) string {
	switch paused := row.State == "paused"; {
	case paused && !activity.WakeSince.IsZero():
		return "waking"
	case !paused && !activity.IdleSince.IsZero():
		return "idle"
	}
	return row.State
}

func (d *Dashboard) problemOf(s *catalog.Sandbox) string {
	if s.Placement.Paused {
		return ""
	}
	worker, err := d.config.Reader.Node(s.Placement.Worker)
	switch {
	case errors.Is(err, catalog.ErrNotFound), err == nil && !worker.Roles.Has(identity.Worker):
		return "no such worker"
	case !d.config.Live(s.Placement.Worker):
		return "worker is down"
	case len(s.Losses) > 0:
		return "target is taken"
	case s.Misnamed:
		return "id is another project's"
	}
	return ""
}

func (d *Dashboard) describePort(p catalog.Port, public bool, routes []catalog.Route) port {
	shown := port{Port: p.Port, Protocol: p.Protocol, Access: "private"}
	switch {
	case p.Internal:
		shown.Access = "internal"
		return shown
	case public:
		shown.Access = "public"
	}
	if i := slices.IndexFunc(routes, func(r catalog.Route) bool { return r.Port == p.Port }); i >= 0 && p.Protocol != catalog.TCP && p.Protocol != catalog.SSH {
		shown.URL = routes[i].URL
	}
	if u, err := url.Parse(shown.URL); err == nil && d.config.PlainPort != nil && strings.HasSuffix(u.Hostname(), ".localhost") {
		if plain := d.config.PlainPort(); plain != 0 {
			shown.URL = "http://" + u.Hostname() + ":" + strconv.Itoa(int(plain))
		}
	}
	return shown
}

func labelsOf(text string) []string {
	var values map[string]json.RawMessage
	_ = json.Unmarshal([]byte(text), &values) // the catalog holds only objects
	labels := []string{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		value := string(values[key])
		_ = json.Unmarshal(values[key], &value) // only a string changes it
		labels = append(labels, fmt.Sprint(key, "=", value))
	}
	return labels
}
