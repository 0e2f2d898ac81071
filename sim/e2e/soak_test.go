package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

var soakTime = flag.Duration("soak", 10*time.Second, "how long TestSoak runs; from 5m on it also wants flat resources")

// A soak is a mesh under traffic in both directions and row churn, some of whose services keep being killed.
type soak struct {
	*outbound
	origin          *standInAPI
	edges, workers  []*member
	lasting, killed []*member // the same nodes; the former are never killed, so that a leak can add up
	steady          []string  // URLs whose rows never change, so that only a 5xx may refuse them
	served, failed  atomic.Int64
}

const (
	soakSandboxes = 20
	// keepEvery is how many writes lie between two rows that are never written again.
	// Any other row's next write would mend a loss before the end could show it.
	keepEvery = 20
	// ringMiB is the size of a log ring. It is in the heap from the start, but becomes resident only as it fills.
	ringMiB = 7
)

// newSoak has two each of edges, workers and outbound-only workers: one that lasts, and one that is killed.
func newSoak(t *testing.T) *soak {
	s := &soak{outbound: withInternet(t)}
	s.origin = s.standInAPI()
	router, err := s.AddNAT(t.Context(), "router")
	check(t, err)
	check(t, s.internet.Connect(t.Context(), router.Host))
	add := func(region string) []*member {
		edge := s.setUpOnline(rig.NodeSpec{Name: region + "-edge", Region: region, Roles: "edge", Set: map[string]string{
			"egress.ca_file": s.origin.caFile, "api.listen": ":7901",
		}}, false)
		s.start(edge, edge.Services()...)
		worker := s.setUpOnline(rig.NodeSpec{Name: region + "-worker", Region: region, Roles: "worker"}, true)
		s.start(worker, worker.Services()...)
		host, err := router.AddMachine(t.Context(), region+"-home")
		check(t, err)
		home := s.addSplit(rig.NodeSpec{
			Name: host.Name, Region: region, Roles: "worker", Host: host, OutboundOnly: true, InviteFlags: []string{},
			Set: map[string]string{"egress.networks": rig.GuestNetworks, "egress.resolvers": rig.Resolver},
		})
		s.edges, s.workers = append(s.edges, edge), append(s.workers, worker, home)
		return []*member{edge, worker, home}
	}
	s.lasting = add("ams")
	s.killed = add("sjc")
	return s
}

func TestSoak(t *testing.T) {
	s := newSoak(t)
	tenant := s.addTenant()
	tenant.wantWorking()
	for i, worker := range s.workers {
		url := s.publish(worker, "steady"+strconv.Itoa(i), says("steady"))
		for _, edge := range s.edges {
			visitor := s.client(edge)
			eventually(t, func() error { return answers(visitor, url, http.StatusOK, "steady") })
		}
		s.steady = append(s.steady, url)
	}
	ctx, stop := context.WithTimeout(t.Context(), *soakTime)
	var all sync.WaitGroup
	defer all.Wait()
	defer stop()

	ledgers := make([]ledger, len(s.workers))
	rows := make([][]client.Sandbox, len(s.workers))
	for i := range s.workers {
		rows[i] = s.rows(i)
		all.Go(func() { ledgers[i] = s.churn(ctx, s.workers[i], rows[i], rand.New(rand.NewPCG(1, uint64(i)))) })
	}
	for i := range 4 {
		visitor := s.client(s.edges[i%2])
		visitor.Timeout = 10 * time.Second
		visitor.Transport.(*http.Transport).ForceAttemptHTTP2 = i < 2
		all.Go(func() { s.visit(ctx, visitor, rand.New(rand.NewPCG(2, uint64(i)))) })
	}
	for i, a := range tenant.agents {
		all.Go(func() { a.work(ctx, rand.New(rand.NewPCG(4, uint64(i)))) })
	}
	all.Go(func() { tenant.followLogs(ctx) })
	kills, samples := s.killAndSample(ctx, rand.New(rand.NewPCG(3, 0)))
	all.Wait()

	for _, n := range slices.Concat(s.edges, s.workers) {
		for _, l := range ledgers {
			eventually(t, func() error { return l.heldBy(t.Context(), s.api(n)) })
		}
	}
	t.Logf("%d kills; %d requests served, %d refused or cut", kills, s.served.Load(), s.failed.Load())
	check(t, atLeast("requests served", s.served.Load(), 1))
	for i, worker := range s.workers {
		s.wantServed(worker, rows[i])
	}
	tenant.wantWorking()
	tenant.wantNothingLeaked()
	t.Logf("%d outbound connections served, %d cut, %d refused; %d policy changes; %d log entries read",
		tenant.served.Load(), tenant.failed.Load(), tenant.refused.Load(), tenant.changes.Load(), tenant.entries.Load())
	if *soakTime >= 5*time.Minute {
		wantFlat(t, samples)
		// A fifth of the rows are deleted at any time, and one of six nodes is in trouble.
		check(t, atLeast("outbound connections served", tenant.served.Load(), tenant.failed.Load()))
		check(t, atLeast("requests served", s.served.Load(), s.failed.Load()/2))
	}
}

// wantServed shows that the kills left nothing broken: every row can be written, and every edge serves it.
func (s *soak) wantServed(worker *member, rows []client.Sandbox) {
	api := s.api(worker)
	for _, row := range rows {
		eventually(s.t, func() error { _, err := api.Put(s.t.Context(), row); return err })
	}
	for _, edge := range s.edges {
		visitor := s.client(edge)
		for _, row := range rows {
			eventually(s.t, func() error { return answers(visitor, rig.URL(row.ID, 80), http.StatusOK, row.ID+" got") })
		}
	}
}

// rows starts one worker's apps. Each answers with its own sandbox's id and the request's body.
func (s *soak) rows(worker int) (rows []client.Sandbox) {
	for i := worker; i < soakSandboxes; i += len(s.workers) {
		id := "box" + strconv.Itoa(i)
		target, port := s.app(s.workers[worker], http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Upgrade") != "" {
				w.Header().Set("Sandbox", id)
				echoSocket(w, r)
				return
			}
			fmt.Fprintf(w, "%s got %s", id, summary(r.Body))
		}))
		rows = append(rows, client.Sandbox{
			ID: id, Worker: s.workers[worker].Name, Target: target, Access: client.Public, Ports: []client.Port{{Port: 80, TargetPort: port}},
		})
	}
	return rows
}

func (m *mesh) api(n *member) *client.Client {
	api := client.Local(n.Dir)
	m.t.Cleanup(api.Close)
	return api
}

// A ledger has, for each id, the values of max_connections that its row may end
// with: that of the last acknowledged write, or of a later one whose answer was
// lost. Deleted is 0.
type ledger map[string][]int64

func (s *soak) churn(ctx context.Context, worker *member, rows []client.Sandbox, random *rand.Rand) ledger {
	api, l := s.api(worker), ledger{}
	for _, row := range rows {
		l[row.ID] = []int64{0}
	}
	for write := int64(1000); ctx.Err() == nil; write++ {
		row := rows[random.IntN(len(rows))]
		keep := write%keepEvery == 0
		if keep {
			row = client.Sandbox{ID: fmt.Sprintf("%s-kept%d", worker.Name, write), Worker: worker.Name, State: client.Paused}
			l[row.ID] = []int64{0}
		}
		if err := l.check(ctx, api, row.ID); errors.Is(err, errLostWrite) { // any other is a node that is down
			s.t.Error(err)
		}
		var err error
		if !keep && random.IntN(5) == 0 {
			_, err = api.Delete(ctx, row.ID)
		} else {
			row.MaxConnections = write
			_, err = api.Put(ctx, row)
		}
		if err == nil {
			l[row.ID] = nil
		}
		if !slices.Contains(l[row.ID], row.MaxConnections) {
			l[row.ID] = append(l[row.ID], row.MaxConnections)
		}
		time.Sleep(100 * time.Millisecond)
	}
	return l
}

func (l ledger) heldBy(ctx context.Context, api *client.Client) error {
	for id := range l {
		if err := l.check(ctx, api, id); err != nil {
			return err
		}
	}
	return nil
}

var errLostWrite = errors.New("a write is lost")

func (l ledger) check(ctx context.Context, api *client.Client, id string) error {
	row, err := api.Get(ctx, id)
	if err != nil && !client.HasCode(err, client.CodeNotFound) {
		return err
	}
	if !slices.Contains(l[id], row.MaxConnections) {
		return fmt.Errorf("%w: %s holds write %d, want one of %d", errLostWrite, id, row.MaxConnections, l[id])
	}
	return nil
}

// visit sends small requests, uploads and WebSockets. Any may fail, but none may get a wrong answer.
func (s *soak) visit(ctx context.Context, visitor *http.Client, random *rand.Rand) {
	for ; ctx.Err() == nil; time.Sleep(loadPause) {
		id := "box" + strconv.Itoa(random.IntN(soakSandboxes))
		var got, want string
		kind := random.IntN(10)
		switch kind {
		case 0:
			got, want = webSocketRoundTrip(ctx, visitor, rig.URL(id, 80)), "200 OK "+id+" ping"
		case 1:
			got, want = post(visitor, s.steady[random.IntN(len(s.steady))], nil), "200 OK steady"
		default:
			size := []int64{0, 0, 100, 256 << 10}[random.IntN(4)]
			got, want = post(visitor, rig.URL(id, 80), noise(size)), "200 OK "+id+" got "+summary(noise(size))
		}
		switch {
		case got == want:
			s.served.Add(1)
		case strings.HasPrefix(got, "200 "), kind == 1 && strings.HasPrefix(got, "4"):
			s.t.Errorf("got %q, want %q", got, want)
		default:
			s.failed.Add(1)
		}
	}
}

// A sample is what one process held at one moment.
type sample struct{ heap, resident, goroutines, descriptors float64 }

func (s *soak) killAndSample(ctx context.Context, random *rand.Rand) (kills int, samples map[string][]sample) {
	samples = map[string][]sample{}
	type victim struct {
		node    *member
		service string
	}
	var victims []victim
	for _, n := range s.killed {
		for _, service := range n.Services() {
			victims = append(victims, victim{n, service})
		}
	}
	for ; ctx.Err() == nil; kills++ {
		turn := kills % len(victims)
		if turn == 0 { // each round kills every service once
			random.Shuffle(len(victims), func(i, j int) { victims[i], victims[j] = victims[j], victims[i] })
		}
		n, service := victims[turn].node, victims[turn].service
		n.process[service].Kill()
		time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
		s.start(n, service)
		time.Sleep(2 * time.Second)

		for _, n := range s.lasting {
			for _, service := range n.Services() {
				name := n.Name + " " + service
				eventually(s.t, func() error { // a starved service is left out of the metrics
					next, err := sampleOf(n, service)
					if err == nil {
						samples[name] = append(samples[name], next)
					}
					return err
				})
			}
		}
	}
	return kills, samples
}

func sampleOf(n *member, service string) (sample, error) {
	usage, err := n.process[service].Usage()
	if err != nil {
		return sample{}, err
	}
	resp, err := (&http.Client{Transport: &http.Transport{DialContext: n.DialContext, DisableKeepAlives: true}}).Get("http://" + n.Set["admin.listen"] + "/metrics")
	if err != nil {
		return sample{}, err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	metric := func(name string) (float64, error) {
		match := regexp.MustCompile(`(?m)^` + name + `\{[^}]*"` + service + `"[^}]*\} (\S+)`).FindSubmatch(text)
		if match == nil {
			return 0, fmt.Errorf("%s has no %s for %s", n.Name, name, service)
		}
		return strconv.ParseFloat(string(match[1]), 64)
	}
	heap, errHeap := metric("go_memstats_next_gc_bytes")
	goroutines, errGoroutines := metric("go_goroutines")
	return sample{heap / (1 << 20), float64(usage.Resident) / (1 << 20), goroutines, float64(usage.Descriptors)}, errors.Join(err, errHeap, errGoroutines)
}

// wantFlat compares the medians of the second and the last quarter; the first is for warming up.
func wantFlat(t *testing.T, samples map[string][]sample) {
	for process, series := range samples {
		quarter := len(series) / 4
		for what, pick := range map[string]func(sample) float64{
			"heap goal, MiB": func(s sample) float64 { return s.heap },
			"resident, MiB":  func(s sample) float64 { return s.resident },
			"goroutines":     func(s sample) float64 { return s.goroutines },
			"descriptors":    func(s sample) float64 { return s.descriptors },
		} {
			early, late := median(series[quarter:2*quarter], pick), median(series[3*quarter:], pick)
			t.Logf("%s: %s: %.0f, then %.0f", process, what, early, late)
			limit := 1.2*early + 5
			if hasRing := strings.HasSuffix(process, " edge") || strings.HasSuffix(process, " egress"); hasRing && what == "resident, MiB" {
				limit += ringMiB
			}
			if late > limit {
				t.Errorf("%s: %s grew", process, what)
			}
		}
	}
}

func median(series []sample, pick func(sample) float64) float64 {
	var values []float64
	for _, s := range series {
		values = append(values, pick(s))
	}
	slices.Sort(values)
	return values[len(values)/2]
}

func TestRunningOutOfDescriptorsShedsLoadAndRecovers(t *testing.T) {
	prlimit := testenv.Program(t, "prlimit")
	m := onLoopback(t)
	edge := m.addSplit(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	url := m.publish(worker, "web", says("hello"))
	old := m.webSocket(m.client(edge), m.publish(worker, "term", http.HandlerFunc(echoSocket)))
	const limit = 64

	for addr, p := range map[string]*rig.Process{
		edge.ListenAddr("edge.https"):                 edge.process["edge"],
		"127.0.0.1:" + worker.Set["forwarder.port"]:   worker.process["forwarder"],
		"127.0.0.1:" + worker.Set["gossip.peer_port"]: worker.process["node"],
	} {
		run(t, nil, prlimit, "--pid", strconv.Itoa(p.PID), fmt.Sprintf("--nofile=%d:%d", limit, limit))
		var crowd []net.Conn
		for range 2 * limit {
			conn, err := net.Dial("tcp", addr)
			check(t, err)
			crowd = append(crowd, conn)
		}
		eventually(t, func() error {
			usage, err := p.Usage()
			check(t, err)
			return atLeast("descriptors", int64(usage.Descriptors), limit-1)
		})
		check(t, old.echoes("still here"))
		for _, conn := range crowd {
			conn.Close()
		}
		eventually(t, func() error { return answers(m.client(edge), url, http.StatusOK, "hello") })
	}
	check(t, worker.WaitReady(t.Context()))
	// The first URL may have been answered on a pooled tunnel, while the forwarder was still letting go of its crowd.
	later := m.publish(worker, "later", says("later"))
	eventually(t, func() error { return answers(m.client(edge), later, http.StatusOK, "later") })
}
