// Package rig runs real sandmesh processes the way an operator would, either side
// by side on loopback or each on a host of its own: a network namespace on a
// private switch. The lab, the benchmarks and the end-to-end tests stand on it.
//
// Namespaces have no names and children die with their parent, so even a rig
// that is killed leaves nothing on the machine's network. Only the successor of a
// handover, a grandchild, needs [Rig.Close] to end it.
package rig

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
)

// Domain is the base domain of every mesh that a rig founds.
const Domain = "mesh.test"

// Config says what to run, and where.
type Config struct {
	Binary     string // the sandmesh program; see [FindBinary]
	Namespaces bool   // needs root on Linux; otherwise all hosts share loopback
}

// A Rig owns hosts, nodes and processes until it is closed.
// Build it from one goroutine; processes may be started and stopped from any.
type Rig struct {
	Dir string // scratch space, removed by Close

	config Config
	hub    *Host // holds the switch; nil on loopback
	hosts  []*Host
	nodes  []*Node

	mu        sync.Mutex // guards processes
	processes []*Process
}

// New makes an empty rig.
func New(config Config) (*Rig, error) {
	dir, err := os.MkdirTemp("", "sandmesh-rig-")
	if err != nil {
		return nil, err
	}
	r := &Rig{Dir: dir, config: config}
	if config.Namespaces {
		if r.hub, err = r.AddIsland("switch"); err == nil {
			err = r.hub.ns.addSwitch()
		}
		if err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	return r, nil
}

// Close kills every process that the rig started, and removes its hosts and files.
func (r *Rig) Close() error {
	for _, p := range r.Processes() {
		p.Kill()
	}
	for _, h := range r.hosts {
		h.ns.close()
	}
	return os.RemoveAll(r.Dir)
}

// Processes lists all that the rig started, ended or not.
func (r *Rig) Processes() []*Process {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.processes)
}

// AddHost adds a machine on the underlay. Its addresses come from the ranges set
// aside for benchmarks, which no sandbox network overlaps.
func (r *Rig) AddHost(name string) (*Host, error) {
	h, err := r.AddIsland(name)
	if err != nil || r.hub == nil {
		return h, err
	}
	hi, lo := byte(h.index>>8), byte(h.index)
	h.Addr = netip.AddrFrom4([4]byte{198, 18, hi, lo})
	h.Addr6 = netip.AddrFrom16([16]byte{0x20, 0x01, 0, 2, 14: hi, 15: lo})
	err = r.hub.ns.plug(h.ns, fmt.Sprintf("port%d", h.index), netip.PrefixFrom(h.Addr, 16), netip.PrefixFrom(h.Addr6, 64))
	if err != nil {
		return nil, fmt.Errorf("plug in %s: %w", name, err)
	}
	return h, nil
}

// AddIsland adds a machine with nothing but loopback, for [Host.Link] to connect.
func (r *Rig) AddIsland(name string) (*Host, error) {
	ns, err := newNamespace(r.config.Namespaces)
	if err != nil {
		return nil, fmt.Errorf("make host %s: %w", name, err)
	}
	h := &Host{
		Name: name, Addr: netip.AddrFrom4([4]byte{127, 0, 0, 1}), Addr6: netip.IPv6Loopback(),
		rig: r, ns: ns, index: len(r.hosts),
	}
	r.hosts = append(r.hosts, h)
	return h, nil
}
