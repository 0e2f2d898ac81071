package rig

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	_ "embed"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// The addresses that an [Internet] routes, and the value of edge.anycast_ips that names them.
const (
	Anycast4   = "192.0.2.1"
	Anycast6   = "2001:db8:a::1"
	AnycastIPs = Anycast4 + "," + Anycast6
)

const (
	clients4, clients6 = "100.65.0.0/16", "2001:db8:c::/48"
	edgeAS             = 64512
	firstRouterAS      = 64600
	// landingTimeout is short, so that a probe sent into a stale route does not hide the recovery.
	landingTimeout = time.Second
)

// edgeBIRD is a copy of deploy/bird/bird.conf; a test keeps them equal.
//
//go:embed bgp_edge.conf
var edgeBIRD string

// routerBIRD starts a router's configuration. It announces its clients' networks.
const routerBIRD = `router id %s;
protocol device {}
protocol direct {
	ipv4 { import where net ~ [ ` + clients4 + `+ ]; };
	ipv6 { import where net ~ [ ` + clients6 + `+ ]; };
}
protocol kernel { ipv4 { export where source = RTS_BGP; }; merge paths; }
protocol kernel { ipv6 { export where source = RTS_BGP; }; merge paths; }
template bgp peer { local as %d; connect delay time 1; connect retry time 1; error wait time 1, 2; }
`

// An Internet is the world outside a mesh: in each region a BGP router and a
// client behind it. The routers all peer with each other, and each with its
// region's edges, so the shortest path from a client leads to its own region.
// It has cables of its own, and faults on the underlay leave it alone.
type Internet struct {
	rig     *Rig
	routers map[string]*router
	cables  int
}

type router struct {
	*Host
	as     int
	client *Host
	config strings.Builder
}

// A cable is the addresses of a link's two ends, IPv4 first.
type cable struct{ here, there [2]netip.Addr }

// AddInternet connects the edges' hosts, given by region, and starts BIRD on each
// of them and each router. A region with no edges still gets a client. The
// sessions take a few seconds to come up.
func (r *Rig) AddInternet(ctx context.Context, edges map[string][]*Host) (*Internet, error) {
	if r.hub == nil {
		return nil, errNoNamespaces
	}
	in := &Internet{rig: r, routers: map[string]*router{}}
	regions := slices.Sorted(maps.Keys(edges))
	for i, region := range regions {
		here, err := in.addRouter(ctx, region, i)
		if err != nil {
			return nil, err
		}
		for _, other := range regions[:i] {
			there := in.routers[other]
			c, err := in.lay(here.Host, there.Host, false)
			if err != nil {
				return nil, err
			}
			here.peer(c.there, there.as)
			there.peer(c.here, here.as)
		}
		for _, edge := range edges[region] {
			if err := in.addEdge(ctx, here, edge); err != nil {
				return nil, err
			}
		}
	}
	for _, rt := range in.routers {
		if err := rt.startBIRD(map[string]string{"bird.conf": rt.config.String()}); err != nil {
			return nil, err
		}
	}
	return in, nil
}

func (in *Internet) addRouter(ctx context.Context, region string, index int) (*router, error) {
	host, err := in.rig.AddIsland(region + "-router")
	if err != nil {
		return nil, err
	}
	client, err := in.rig.AddIsland(region + "-client")
	if err != nil {
		return nil, err
	}
	const forward = "cd /proc/sys/net && echo 1 >ipv4/ip_forward && echo 1 >ipv6/conf/all/forwarding"
	if _, err := host.Run(ctx, "sh", "-c", forward); err != nil {
		return nil, err
	}
	c, err := in.lay(host, client, true)
	if err != nil {
		return nil, err
	}
	client.Addr, client.Addr6 = c.there[0], c.there[1]
	rt := &router{Host: host, as: firstRouterAS + index, client: client}
	fmt.Fprintf(&rt.config, routerBIRD, c.here[0], rt.as)
	in.routers[region] = rt
	return rt, client.routeVia(ctx, c.here, "0.0.0.0/0", "::/0")
}

func (in *Internet) addEdge(ctx context.Context, rt *router, edge *Host) error {
	c, err := in.lay(rt.Host, edge, false)
	if err != nil {
		return err
	}
	rt.peer(c.there, edgeAS)
	if err := edge.routeVia(ctx, c.here, clients4, clients6); err != nil {
		return err
	}
	site := fmt.Sprintf(`define ROUTER_ID = %s; define LOCAL_AS = %d;
define NEIGHBOR4 = %s; define NEIGHBOR6 = %s; define NEIGHBOR_AS = %d;
define ANYCAST4 = [ %s/32 ]; define ANYCAST6 = [ %s/128 ];
`, c.there[0], edgeAS, c.here[0], c.here[1], rt.as, Anycast4, Anycast6)
	return edge.startBIRD(map[string]string{"bird.conf": edgeBIRD, "site.conf": site})
}

// lay links two hosts with the next free addresses, from the clients' ranges or the routers'.
func (in *Internet) lay(here, there *Host, toClient bool) (cable, error) {
	in.cables++
	if in.cables > 255 {
		return cable{}, fmt.Errorf("too many regions and edges: an internet has %d cables", in.cables-1)
	}
	v4, v6 := "100.64.%d.1", "2001:db8:1:%x::1"
	if toClient {
		v4, v6 = "100.65.%d.1", "2001:db8:c:%x::1"
	}
	first4, first6 := netip.MustParseAddr(fmt.Sprintf(v4, in.cables)), netip.MustParseAddr(fmt.Sprintf(v6, in.cables))
	c := cable{here: [2]netip.Addr{first4, first6}, there: [2]netip.Addr{first4.Next(), first6.Next()}}
	prefixes := func(end [2]netip.Addr) []netip.Prefix {
		return []netip.Prefix{netip.PrefixFrom(end[0], 30), netip.PrefixFrom(end[1], 64)}
	}
	return c, here.Link(there, prefixes(c.here), prefixes(c.there))
}

func (rt *router) peer(addrs [2]netip.Addr, as int) {
	for i, family := range []string{"ipv4", "ipv6"} {
		fmt.Fprintf(&rt.config, "protocol bgp from peer { neighbor %s as %d; %s { import all; export all; }; }\n", addrs[i], as, family)
	}
}

func (h *Host) routeVia(ctx context.Context, gateway [2]netip.Addr, to4, to6 string) error {
	cmd := exec.CommandContext(ctx, "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(fmt.Sprintf("route add %s via %s\nroute add %s via %s\n", to4, gateway[0], to6, gateway[1]))
	_, err := h.RunCommand(cmd)
	return err
}

func (h *Host) startBIRD(files map[string]string) error {
	bird, err := exec.LookPath("bird")
	if err != nil {
		if bird, err = exec.LookPath("/usr/sbin/bird"); err != nil {
			return fmt.Errorf("anycast needs BIRD 2, which Debian calls bird2: %w", err)
		}
	}
	dir, err := os.MkdirTemp(h.rig.Dir, "bird-")
	if err != nil {
		return err
	}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	_, err = h.Start(bird, "-d", "-c", filepath.Join(dir, "bird.conf"), "-s", filepath.Join(dir, "ctl"))
	return err
}

// Client returns a region's client, or nil.
func (in *Internet) Client(region string) *Host {
	if rt := in.routers[region]; rt != nil {
		return rt.client
	}
	return nil
}

// Transport sends every request from a region's client to an anycast address, each on a new connection.
func (in *Internet) Transport(region, anycast string, roots *x509.CertPool) *http.Transport {
	return &http.Transport{
		TLSClientConfig:   &tls.Config{RootCAs: roots},
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, kind, _ string) (net.Conn, error) {
			client := in.Client(region)
			if client == nil {
				return nil, fmt.Errorf("no region is named %q", region)
			}
			ctx, cancel := context.WithTimeout(ctx, landingTimeout)
			defer cancel()
			return client.DialContext(ctx, kind, net.JoinHostPort(anycast, "443"))
		},
		TLSHandshakeTimeout: landingTimeout,
	}
}

// Landing returns the name of the edge that answers a new connection from a
// region's client to an anycast address.
func (in *Internet) Landing(ctx context.Context, region, anycast string, roots *x509.CertPool) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*landingTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+Domain, nil)
	if err != nil {
		return "", err
	}
	resp, err := in.Transport(region, anycast, roots).RoundTrip(req)
	if err != nil {
		return "", fmt.Errorf("from %s to %s: %w", region, anycast, err)
	}
	defer resp.Body.Close()
	return resp.Header.Get("X-Sandmesh-Edge"), nil
}
