package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// within checks a promised time. The trial causes a fault, returns how long the
// mesh took to get over it, and mends it. A busy machine can make any one trial
// slow, so the best of a few counts.
func within(t *testing.T, what string, limit time.Duration, trial func() time.Duration) {
	t.Helper()
	const trials = 4
	for range trials {
		took := trial()
		if t.Logf("%s: %v", what, took.Round(10*time.Millisecond)); took <= limit {
			return
		}
	}
	t.Errorf("%s took more than %v, %d times", what, limit, trials)
}

func TestAnycastFollowsTheHealthyEdges(t *testing.T) {
	testenv.Program(t, "bird")
	m := inNamespaces(t)
	edgeIn := func(region string) *member {
		return m.addSplit(rig.NodeSpec{Name: region, Region: region, Roles: "edge", Set: map[string]string{"edge.anycast_ips": rig.AnycastIPs}})
	}
	ams, sjc, syd := edgeIn("ams"), edgeIn("sjc"), edgeIn("syd")
	internet, err := m.AddInternet(t.Context(), map[string][]*rig.Host{"ams": {ams.Host}, "sjc": {sjc.Host}, "syd": {syd.Host}})
	check(t, err)
	amsWorker := m.add(rig.NodeSpec{Name: "ams-worker", Region: "ams", Roles: "worker"})
	sjcWorker := m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	url := m.publish(amsWorker, "web", says("hello"))
	roots, err := ams.Roots()
	check(t, err)

	// lands waits until a region's client reaches its own edge, or another, over both IPv4 and IPv6.
	lands := func(region string, atHome bool) time.Duration {
		t.Helper()
		return eventually(t, func() error {
			time.Sleep(50 * time.Millisecond) // handshakes are dear
			for _, addr := range []string{rig.Anycast4, rig.Anycast6} {
				edge, err := internet.Landing(t.Context(), region, addr, roots)
				if err != nil {
					return err
				}
				if (edge == region) != atHome {
					return fmt.Errorf("a client in %s reaches %s at %s", region, edge, addr)
				}
			}
			return nil
		})
	}
	home := func(region string) { t.Helper(); lands(region, true) }
	elsewhere := func(region string) time.Duration { t.Helper(); return lands(region, false) }
	served := func(region string) {
		t.Helper()
		client := &http.Client{Transport: internet.Transport(region, rig.Anycast4, roots)}
		eventually(t, func() error { return answers(client, url, http.StatusOK, "hello") })
	}
	for _, region := range []string{"ams", "sjc", "syd"} {
		home(region)
		served(region)
	}

	// Through the next two faults, which outlast any lease, syd's edge has no node.
	syd.process["node"].Kill()
	within(t, "failover after kill -9", 5*time.Second, func() time.Duration {
		sjc.process["edge"].Kill()
		took := elsewhere("sjc")
		served("sjc")
		m.start(sjc, "edge")
		home("sjc")
		return took
	})
	within(t, "failover after SIGSTOP", 5*time.Second, func() time.Duration {
		check(t, sjc.process["edge"].Signal(syscall.SIGSTOP))
		took := elsewhere("sjc")
		check(t, sjc.process["edge"].Signal(syscall.SIGCONT))
		home("sjc")
		return took
	})
	home("syd")
	m.start(syd, "node")

	within(t, "failover after SIGTERM", time.Second, func() time.Duration {
		check(t, sjc.process["edge"].Signal(syscall.SIGTERM))
		took := elsewhere("sjc")
		check(t, sjc.process["edge"].Wait(t.Context()))
		m.start(sjc, "edge")
		home("sjc")
		return took
	})

	m.sandmesh(ams, "drain", "sjc")
	elsewhere("sjc")
	m.sandmesh(ams, "undrain", "sjc")
	home("sjc")

	// With the regions apart, only the edge that has no worker of its own is cut off.
	within(t, "failover after being cut off", 15*time.Second, func() time.Duration {
		home("syd")
		check(t, m.Partition(t.Context(), []*rig.Host{ams.Host, amsWorker.Host}, []*rig.Host{sjc.Host, sjcWorker.Host}, []*rig.Host{syd.Host}))
		took := elsewhere("syd")
		client := m.client(sjc) // once this is answered, sjc has noticed too
		eventually(t, func() error { return answers(client, url, http.StatusServiceUnavailable, "worker_unreachable") })
		home("ams")
		home("sjc")
		check(t, m.Heal(t.Context()))
		return took
	})
	home("syd")
	served("syd")
	if log := ams.process["edge"].Log(); strings.Contains(log, "cut off") {
		t.Errorf("ams withdrew while it reached a worker:\n%s", log)
	}
}

func TestAnUpgradeKeepsTheAnycastAddress(t *testing.T) {
	m := inNamespaces(t)
	ams := m.setUp(rig.NodeSpec{Name: "ams", Region: "ams", Roles: "edge", Set: map[string]string{"edge.anycast_ips": rig.Anycast4}})
	monitor, err := ams.Start(testenv.Program(t, "ip"), "monitor", "address", "dev", "lo")
	check(t, err)
	m.start(ams, ams.Services()...)
	renewed := func(times int) {
		t.Helper()
		before := strings.Count(monitor.Log(), rig.Anycast4)
		eventually(t, func() error {
			if strings.Count(monitor.Log(), rig.Anycast4) < before+times {
				return errors.New("the lease is not being renewed")
			}
			return nil
		})
	}
	renewed(1)
	check(t, ams.process["edge"].Signal(syscall.SIGHUP))
	check(t, ams.process["edge"].Wait(t.Context()))
	renewed(3)
	if log := monitor.Log(); strings.Contains(log, "Deleted") {
		t.Errorf("the address went away:\n%s", log)
	}
}
