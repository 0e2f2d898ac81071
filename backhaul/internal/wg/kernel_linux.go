package wg

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// CheckKernel says what a kernel device lacks here. Asking loads the module, if there is one.
func CheckKernel() error {
	if err := checkAdmin(); err != nil {
		return err
	}
	if _, err := netlink.GenlFamilyGet("wireguard"); err != nil {
		return errors.New("the kernel has no WireGuard: try `modprobe wireguard`")
	}
	return nil
}

// OpenKernel creates a kernel device, or adopts the one that an earlier run left, sessions and all.
func OpenKernel(c Config) (Device, error) {
	if err := CheckKernel(); err != nil {
		return nil, err
	}
	kept, err := keepLink(c.Name, "wireguard")
	if err != nil {
		return nil, err
	}
	if !kept {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = c.Name
		if err := netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs}); err != nil {
			return nil, fmt.Errorf("create %s: %w", c.Name, err)
		}
	}
	device, err := control(c)
	if err != nil {
		return nil, err
	}
	return device, nil
}

// controlled is a device that wgctrl reaches: by netlink, or by wireguard-go's socket.
type controlled struct {
	name   string
	client *wgctrl.Client
	route  overlayRoute
}

// control gives an existing link its key, port and address.
func control(c Config) (*controlled, error) {
	client, err := wgctrl.New()
	if err != nil {
		return nil, fmt.Errorf("open wgctrl: %w", err)
	}
	d := &controlled{name: c.Name, client: client}
	err = client.ConfigureDevice(c.Name, wgtypes.Config{PrivateKey: &c.PrivateKey, ListenPort: new(int(c.Port))})
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		err = portTaken(c, err)
	case err != nil:
		err = fmt.Errorf("configure %s: %w", c.Name, err)
	default:
		d.route, err = bringUp(c)
	}
	if err != nil {
		client.Close()
		return nil, err
	}
	return d, nil
}

func (d *controlled) Name() string          { return d.name }
func (d *controlled) Done() <-chan struct{} { return nil }
func (d *controlled) Close() error          { return d.client.Close() }

func (d *controlled) SetPathMTU(mtu int) error { return d.route.limit(mtu) }

func (d *controlled) Peers() ([]wgtypes.Peer, error) {
	device, err := d.client.Device(d.name)
	if err != nil {
		return nil, err
	}
	return device.Peers, nil
}

func (d *controlled) SetPeers(peers []wgtypes.PeerConfig) error {
	return d.client.ConfigureDevice(d.name, wgtypes.Config{Peers: peers})
}
