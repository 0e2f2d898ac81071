package docker

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	moby "github.com/moby/moby/client"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// An engine is Docker or Podman, as an [adapter.Runtime].
type engine struct {
	api  *moby.Client
	site site

	mu    sync.Mutex
	known map[string]known // by container id; pruned by List
}

// known is what Get last found. A listing says too little to make a row of, and inspecting
// every container for each event would cost too much. So List repeats this while it seems to hold.
type known struct {
	object    adapter.Object
	summary   string // what a listing shows of it too
	device    veth   // a restart may keep all else, but makes a new one
	inherited error  // from checkImage; a container's image never changes
}

func summarize(name string, state container.ContainerState, networks map[string]*network.EndpointSettings) string {
	parts := []string{name, string(state)}
	for _, key := range slices.Sorted(maps.Keys(networks)) {
		parts = append(parts, key, addressOf(networks[key]).String())
	}
	return strings.Join(parts, " ")
}

// List gives a container that has changed as no more than its names, which sends the reconciler to Get.
func (e *engine) List(ctx context.Context) ([]adapter.Object, error) {
	listing, err := e.api.ContainerList(ctx, moby.ContainerListOptions{All: true})
	if err != nil {
		return nil, err
	}
	devices, _ := listVeths() // without them all containers seem changed, and Get says why

	e.mu.Lock()
	defer e.mu.Unlock()
	var objects []adapter.Object
	kept := map[string]known{}
	for _, c := range listing.Items {
		if !adapter.Labelled(c.Labels) {
			continue
		}
		name := ownName(c.Names)
		o := e.site.identify(name, c.ID)
		if k, ok := e.known[c.ID]; ok {
			kept[c.ID] = k
			if c.NetworkSettings != nil && k.summary == summarize(name, c.State, c.NetworkSettings.Networks) && devices[k.device.index] == k.device {
				o = k.object
			}
		}
		objects = append(objects, o)
	}
	e.known = kept
	return objects, nil
}

// ownName passes over the aliases that --link gives a container, such as /other/alias.
func ownName(names []string) string {
	for _, name := range names {
		name = strings.TrimPrefix(name, "/")
		if !strings.Contains(name, "/") {
			return name
		}
	}
	return ""
}

// Get inspects the container, and finds the worker's end of its cable.
func (e *engine) Get(ctx context.Context, listed adapter.Object) (adapter.Object, error) {
	c, err := e.inspect(ctx, listed.UID)
	if err != nil {
		return adapter.Object{}, err
	}
	e.mu.Lock()
	k, ok := e.known[c.ID]
	e.mu.Unlock()
	if !ok {
		if k.inherited, err = e.checkImage(ctx, c.Image); err != nil {
			return adapter.Object{}, err
		}
	}
	o := e.site.describe(c, k.inherited)
	k.device = veth{}
	live := o.Err == nil && o.State != adapter.Down
	if live {
		if k.device, err = e.attach(ctx, &o, c); err != nil {
			return adapter.Object{}, err
		}
	}
	k.object, k.summary = o, summarize(o.Name, c.State.Status, c.NetworkSettings.Networks)
	if live && k.device == (veth{}) {
		k.summary = "" // it may be in the middle of a restart, after which a listing shows it just as before
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.known[c.ID] = k
	return o, nil
}

// inspect returns a container with none of the parts that this package reads left nil.
func (e *engine) inspect(ctx context.Context, id string) (container.InspectResponse, error) {
	result, err := e.api.ContainerInspect(ctx, id, moby.ContainerInspectOptions{})
	c := result.Container
	switch {
	case errdefs.IsNotFound(err):
		return c, adapter.ErrGone
	case err == nil && (c.State == nil || c.Config == nil || c.HostConfig == nil || c.NetworkSettings == nil):
		return c, fmt.Errorf("the engine describes the container %.12s only in part", id)
	}
	return c, err
}

// checkImage returns why containers of an image are refused, if they are.
func (e *engine) checkImage(ctx context.Context, image string) (refusal, err error) {
	if strings.TrimPrefix(image, "sha256:") == "" { // Podman's --rootfs
		return nil, nil
	}
	result, err := e.api.ImageInspect(ctx, image)
	switch {
	case errdefs.IsNotFound(err):
		return errImageGone, nil
	case err != nil || result.Config == nil:
		return nil, err
	}
	return inherited(result.Config.Labels), nil
}

// attach gives a live container its target and device, or else its refusal.
//
// An address alone is not enough. A rootless or remote engine's addresses mean nothing here, or
// worse, another container. One counts only if the worker's route to it ends at that container's veth.
func (e *engine) attach(ctx context.Context, o *adapter.Object, c container.InspectResponse) (veth, error) {
	networks := c.NetworkSettings.Networks
	for _, name := range slices.Sorted(maps.Keys(networks)) {
		addr := addressOf(networks[name])
		if !addr.IsValid() {
			continue
		}
		device, err := findVeth(c.State.Pid, addr)
		if err != nil {
			return veth{}, fmt.Errorf("find the container's device: %w", err)
		}
		if device != (veth{}) {
			o.Target, o.Device = addr.String(), device.name
			if mac := networks[name].MacAddress; len(mac) > 0 { // Podman gives the name to the next container
				o.Device += "/" + mac.String()
			}
			return device, nil
		}
	}
	// It may only have stopped since it was inspected.
	now, err := e.inspect(ctx, c.ID)
	if err == nil && now.State.Pid != c.State.Pid {
		o.State = adapter.Down
	} else {
		o.Err = errNoRoute
	}
	return veth{}, err
}

// Pause freezes the container's processes. It keeps its memory and its address.
func (e *engine) Pause(ctx context.Context, o adapter.Object) error {
	_, err := e.api.ContainerPause(ctx, o.UID, moby.ContainerPauseOptions{})
	return err
}

// Resume thaws them.
func (e *engine) Resume(ctx context.Context, o adapter.Object) error {
	_, err := e.api.ContainerUnpause(ctx, o.UID, moby.ContainerUnpauseOptions{})
	return err
}

// Report has nothing to add to the reconciler's log: a container's labels cannot be written.
func (*engine) Report(context.Context, adapter.Object, adapter.Outcome) error { return nil }
