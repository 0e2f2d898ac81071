package docker

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

const (
	tokenLabel = adapter.Prefix + "token_sha256"
	maxID      = 57 // as the catalog allows
)

var (
	errHostNetwork   = errors.New("it is on the host's network, where its ports cannot be told from the worker's own: put it on a bridge")
	errSharedNetwork = errors.New("it shares another container's network, and so its address: label that container instead")
	errImageGone     = errors.New("its image has been removed, so its labels cannot be told from the image's: create the container again")
	errNoRoute       = errors.New("this worker reaches it by no veth: it needs a bridge network of an engine that runs as root, " +
		"and `sandmesh docker` must be in the host's network and PID namespaces")
)

// A site is what all rows of one adapter have in common. No label has a say in it.
type site struct {
	worker, project, prefix, domain string
}

// identify names a container's row. Docker's own names, such as happy_turing, are respelled to fit in a host name.
func (s site) identify(name, uid string) adapter.Object {
	id := s.prefix + strings.Map(func(c rune) rune {
		if 'a' <= c && c <= 'z' || '0' <= c && c <= '9' {
			return c
		}
		return '-'
	}, strings.ToLower(name))
	id = strings.Trim(id, "-")
	if len(id) > maxID {
		sum := sha256.Sum256([]byte(name))
		suffix := "-" + hex.EncodeToString(sum[:4])
		id = id[:maxID-len(suffix)] + suffix
	}
	return adapter.Object{ID: id, Project: s.project, Domain: s.domain, Name: name, UID: uid}
}

// describe reads all of a container but its address. fromImage is a refusal for its image's sake.
func (s site) describe(c container.InspectResponse, fromImage error) adapter.Object {
	o := s.identify(strings.TrimPrefix(c.Name, "/"), c.ID)
	o.Worker = s.worker
	switch c.State.Status {
	case container.StateRunning:
		o.State = adapter.Running
	case container.StatePaused:
		o.State = adapter.Paused
	}
	var errLabels error
	o.Settings, errLabels = settingsOf(c.Config.Labels)
	o.Err = cmp.Or(fromImage, errLabels, checkNetworks(c, o.Settings))
	return o
}

func settingsOf(labels map[string]string) (adapter.Settings, error) {
	settings, err := adapter.Parse(labels, tokenLabel)
	hash, given := labels[tokenLabel]
	if err != nil || !given {
		return settings, err
	}
	hash = strings.TrimSuffix(strings.TrimSpace(hash), "  -") // as sha256sum prints it
	if sum, err := hex.DecodeString(hash); err != nil || len(sum) != sha256.Size {
		return settings, &adapter.LabelError{Label: tokenLabel, Problem: "must be 64 hex digits, from `printf %s \"$TOKEN\" | sha256sum`"}
	}
	settings.TokenSHA256 = strings.ToLower(hash)
	return settings, nil
}

func checkNetworks(c container.InspectResponse, settings adapter.Settings) error {
	switch mode := c.HostConfig.NetworkMode; {
	case mode.IsHost():
		return errHostNetwork
	case mode.IsContainer():
		return errSharedNetwork
	case settings.Egress != nil && len(c.NetworkSettings.Networks) > 1:
		return &adapter.LabelError{Label: adapter.Prefix + "egress", Problem: "governs one address, and the container is on several networks: keep it to one"}
	}
	return nil
}

// inherited refuses an image that has a label of ours. The engine merges an image's labels into
// its containers', so its author could otherwise publish them, join an app, or name a secret.
func inherited(imageLabels map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(imageLabels)) {
		if adapter.Labelled(map[string]string{key: ""}) {
			return fmt.Errorf("its image has the label %.80q, which only `run --label` may set: build the image without it", key)
		}
	}
	return nil
}

// addressOf prefers IPv4, on which most apps listen. The result is not valid if there is no address.
func addressOf(endpoint *network.EndpointSettings) netip.Addr {
	if endpoint == nil {
		return netip.Addr{}
	}
	return cmp.Or(endpoint.IPAddress, endpoint.GlobalIPv6Address).Unmap()
}

// A veth is the worker's end of a container's cable.
type veth struct {
	index int
	name  string
}
