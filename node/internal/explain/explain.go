// Package explain gets the question "why does this URL fail?" to an edge, and the answer back.
//
// The edge service walks the path itself, with the code that serves requests.
// Its own node asks it over edge.sock, and adds what backhaul.sock knows of the
// WireGuard handshake. Any other node asks that node, over the peer port.
package explain

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

const (
	// Path is the route on api.sock and edge.sock.
	Path = "/v1/explain"
	// topic names the call between nodes, and its format: a URL, answered by a JSON [client.Explanation].
	topic = "explain/1"

	maxURL = 2048
	// maxAsked bounds the questions of other nodes that are answered at once.
	maxAsked = 8
	// maxWalk ends a walk before the node that asked for it gives up.
	maxWalk = 14 * time.Second

	// edgeUnreachable is no code that a visitor gets, as there is no edge to give it.
	edgeUnreachable = "edge_unreachable"
)

// Config is what an [Explainer] needs.
type Config struct {
	Self    *identity.Self
	Reader  *catalog.Reader
	Calls   *peer.Calls // not yet running
	Members *membership.Tracker
	Prober  probe.Prober
}

// An Explainer serves [Path] on api.sock, and answers other nodes.
type Explainer struct{ Config }

type question struct {
	URL  string `json:"url"`
	Edge string `json:"edge,omitempty"`
}

// New returns an Explainer.
func New(config Config) *Explainer {
	x := &Explainer{config}
	x.Calls.Handle(topic, maxAsked, func(ctx context.Context, _ identity.Member, url []byte) []byte {
		reply, _ := json.Marshal(x.askOwnEdge(ctx, string(url))) // it has only strings and finite numbers
		return reply
	})
	return x
}

func (x *Explainer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	q, _, err := readQuestion(w, r)
	if err == nil {
		q.Edge, err = x.chooseEdge(q.Edge)
	}
	switch {
	case err != nil:
		api.WriteError(w, err)
	case q.Edge == x.Self.Name:
		api.WriteJSON(w, http.StatusOK, x.askOwnEdge(r.Context(), q.URL))
	default:
		api.WriteJSON(w, http.StatusOK, x.askOtherEdge(r.Context(), q))
	}
}

// readQuestion takes a bare host name too.
func readQuestion(w http.ResponseWriter, r *http.Request) (q question, u *url.URL, err error) {
	if err := api.ReadJSON(w, r, &q); err != nil {
		return q, nil, err
	}
	q.URL = strings.TrimSpace(q.URL)
	if !strings.Contains(q.URL, "://") {
		q.URL = "https://" + q.URL
	}
	if u, err = url.Parse(q.URL); err != nil || u.Hostname() == "" || len(q.URL) > maxURL {
		return q, nil, &catalog.FieldError{Field: "url", Reason: fmt.Sprintf("must be like https://3000-web.example.com, in at most %d bytes", maxURL)}
	}
	return q, u, nil
}

// chooseEdge prefers this node, then live edges, then near ones.
func (x *Explainer) chooseEdge(named string) (string, error) {
	nodes, err := x.Reader.Nodes()
	if err != nil {
		return "", err
	}
	var edges []string
	for _, n := range nodes {
		if n.Roles.Has(identity.Edge) {
			edges = append(edges, n.Name)
		}
	}
	switch {
	case slices.Contains(edges, named):
		return named, nil
	case len(edges) == 0:
		return "", &client.Error{Code: client.CodeNotFound, Message: "this node knows of no edge, so no URL is served: see `sandmesh nodes`"}
	case named != "":
		return "", &catalog.FieldError{Field: "edge", Reason: fmt.Sprintf("no edge is called %.70q; there are %s", named, strings.Join(edges, ", "))}
	}
	distance := func(name string) time.Duration {
		rtt, measured := x.Members.RTT(name)
		switch {
		case name == x.Self.Name:
			return -1
		case !x.Members.Live(name):
			return time.Hour
		case !measured:
			return time.Minute
		}
		return rtt
	}
	return slices.MinFunc(edges, func(a, b string) int { return cmp.Compare(distance(a), distance(b)) }), nil
}

func (x *Explainer) askOtherEdge(ctx context.Context, q question) (answer client.Explanation) {
	reply, err := x.Calls.Call(ctx, q.Edge, topic, []byte(q.URL))
	if err == nil {
		err = json.Unmarshal(reply, &answer)
	}
	if err != nil {
		return noEdge(q.Edge, err, "its node service is down or cut off, though the edge may be serving: check it, or choose another with --edge")
	}
	return answer
}

func (x *Explainer) askOwnEdge(ctx context.Context, url string) (answer client.Explanation) {
	ctx, cancel := context.WithTimeout(ctx, maxWalk)
	defer cancel()
	err := x.Prober.Ask(ctx, ipc.Edge, http.MethodPost, Path, question{URL: url}, &answer)
	if errors.Is(err, datadir.ErrNotRunning) {
		err = errors.New("the edge service is not running")
	}
	if err != nil {
		return noEdge(x.Self.Name, err, "see `sandmesh status` there")
	}
	if i := slices.IndexFunc(answer.Steps, func(s client.Step) bool { return s.Name == client.StepBackhaul }); i >= 0 {
		answer.Steps[i].Detail += x.handshakeWith(ctx, answer.Worker)
	}
	return answer
}

func noEdge(name string, err error, fix string) client.Explanation {
	return client.Explanation{Edge: name, Steps: []client.Step{{
		Name: client.StepEdge, Detail: fmt.Sprintf("%s cannot be asked: %v", name, err), Error: edgeUnreachable, Fix: fix,
	}}}
}

// handshakeWith describes the WireGuard session with a worker, if there should be one.
func (x *Explainer) handshakeWith(ctx context.Context, worker string) string {
	if node, err := x.Reader.Node(worker); err != nil || node.BackhaulMode == string(backhaul.Direct) || worker == x.Self.Name {
		return ""
	}
	device, err := x.Prober.Device(ctx)
	if err != nil {
		return "; the backhaul service of " + x.Self.Name + " does not answer"
	}
	i := slices.IndexFunc(device.Peers, func(p backhaul.Peer) bool { return p.Name == worker })
	switch {
	case i < 0:
		return "; the device has no such peer"
	case device.Peers[i].LastHandshake.IsZero():
		return "; no handshake has ever completed"
	}
	// The device stamps handshakes with the host's clock.
	return fmt.Sprintf("; last handshake %v ago", time.Since(device.Peers[i].LastHandshake).Round(time.Second))
}

// ForEdge serves [Path] on edge.sock.
func ForEdge(walk func(context.Context, *url.URL) client.Explanation) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if _, u, err := readQuestion(w, r); err != nil {
			api.WriteError(w, err)
		} else {
			api.WriteJSON(w, http.StatusOK, walk(r.Context(), u))
		}
	}
}
