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

// report logs how long the mesh took to get over a fault. The promised limits are
// checked in virtual time, by the tests of packages node and edge/internal/anycast.
func report(t *testing.T, what string, took time.Duration) {
	t.Helper()
	t.Logf("%s: %v", what, took.Round(10*time.Millisecond))
}

func TestAnycastFollowsTheHealthyEdges(t *testing.T) {
	ip, _ := testenv.Program(t, "ip"), testenv.Program(t, "bird")
	t.Parallel()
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
	sjc.process["edge"].Kill()
	report(t, "failover after kill -9", elsewhere("sjc"))
	served("sjc")
	m.start(sjc, "edge")
	home("sjc")

	check(t, sjc.process["edge"].Signal(syscall.SIGSTOP))
	report(t, "failover after SIGSTOP", elsewhere("sjc"))
	check(t, sjc.process["edge"].Signal(syscall.SIGCONT))
	home("sjc")

	home("syd")
	m.start(syd, "node")

	// An edge that is told to stop does not leave its addresses to lapse.
	check(t, sjc.process["edge"].Signal(syscall.SIGTERM))
	left := make(chan string, 1)
	go func() {
		exit := sjc.process["edge"].Wait(t.Context())
		out, err := sjc.Run(t.Context(), ip, "address", "show", "dev", "lo")
		left <- fmt.Sprint(errors.Join(exit, err), out)
	}()
	report(t, "failover after SIGTERM", elsewhere("sjc"))
	if out := <-left; !strings.HasPrefix(out, "<nil>") || strings.Contains(out, rig.Anycast4) {
		t.Errorf("after SIGTERM: %s", out)
	}
	m.start(sjc, "edge")
	home("sjc")

	m.sandmesh(ams, "drain", "sjc")
	elsewhere("sjc")
	m.sandmesh(ams, "undrain", "sjc")
	home("sjc")

	// With the regions apart, only the edge that has no worker of its own is cut off.
	home("syd")
	logged := len(ams.process["edge"].Log()) // before there were workers, a slow newcomer could cut ams off
	check(t, m.Partition(t.Context(), []*rig.Host{ams.Host, amsWorker.Host}, []*rig.Host{sjc.Host, sjcWorker.Host}, []*rig.Host{syd.Host}))
	report(t, "failover after being cut off", elsewhere("syd"))
	client := m.client(sjc) // once this is answered, sjc has noticed too
	eventually(t, func() error { return answers(client, url, http.StatusServiceUnavailable, "worker_unreachable") })
	home("ams")
	home("sjc")
	check(t, m.Heal(t.Context()))
	home("syd")
	served("syd")
	if log := ams.process["edge"].Log()[logged:]; strings.Contains(log, "cut off") {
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
	} else if !strings.Contains(log, "valid_lft 3sec") {
		t.Errorf("the kernel was not given the lease's lifetime:\n%s", log)
	}
}
