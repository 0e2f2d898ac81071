package wg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
)

// CheckTun says what a TUN device lacks here.
func CheckTun() error {
	if err := checkAdmin(); err != nil {
		return err
	}
	clone, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("there is no TUN driver (%w): try `modprobe tun`, or pass the device into the container", err)
	}
	return clone.Close()
}

// tunDevice is wireguard-go in this process. Its control socket is the usual one, so wg(8) shows it.
type tunDevice struct {
	*controlled
	engine   *device.Device
	listener net.Listener
	serving  sync.WaitGroup
}

// OpenTun runs wireguard-go on a persistent TUN device, which it creates unless an earlier run has.
// While no process holds the device its packets are dropped, and TCP sends them again.
func OpenTun(c Config) (_ Device, err error) {
	if err := CheckTun(); err != nil {
		return nil, err
	}
	if _, err := keepLink(c.Name, "tuntap"); err != nil {
		return nil, err
	}
	link, err := tun.CreateTUN(c.Name, c.MTU)
	if err != nil {
		return nil, fmt.Errorf("attach to %s: %w", c.Name, err)
	}
	d := &tunDevice{engine: device.NewDevice(link, fragmentingBind{conn.NewDefaultBind()}, c.logger())}
	defer func() {
		if err != nil {
			d.Close()
		}
	}()
	if err := persist(link.File()); err != nil {
		return nil, fmt.Errorf("make %s persistent: %w", c.Name, err)
	}
	// Here a taken port comes back as an error that can be told apart, which it does not through the socket.
	err = d.engine.IpcSet(fmt.Sprintf("listen_port=%d\n", c.Port))
	if err == nil {
		err = d.engine.Up()
	}
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, portTaken(c, unix.EADDRINUSE)
	} else if err != nil {
		return nil, fmt.Errorf("start wireguard-go: %w", err)
	}
	if d.listener, err = controlSocket(c.Name); err != nil {
		return nil, fmt.Errorf("open the control socket of %s: %w", c.Name, err)
	}
	d.serving.Go(d.serve)
	if d.controlled, err = control(c); err != nil {
		return nil, err
	}
	return d, nil
}

func persist(link *os.File) error {
	raw, err := link.SyscallConn()
	if err != nil {
		return err
	}
	var errIoctl error
	err = raw.Control(func(fd uintptr) { errIoctl = unix.IoctlSetInt(int(fd), unix.TUNSETPERSIST, 1) })
	return errors.Join(err, errIoctl)
}

// controlSocket listens where wgctrl looks. A socket that is there already is a
// dead run's, since only one process can hold the TUN device.
func controlSocket(name string) (net.Listener, error) {
	const dir = "/var/run/wireguard"
	path := dir + "/" + name + ".sock"
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // if it stays, Listen says so
	// The socket gives out the private key. Linux creates the file with the socket's own mode.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var errMode error
		err := raw.Control(func(fd uintptr) { errMode = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(err, errMode)
	}}
	return config.Listen(context.Background(), "unix", path)
}

func (d *tunDevice) serve() {
	for {
		client, err := d.listener.Accept()
		if err != nil {
			d.engine.Close() // it cannot be configured any more, and Done says so
			return
		}
		d.serving.Go(func() {
			_ = client.SetDeadline(time.Now().Add(controlTimeout)) // fails only when closed
			d.engine.IpcHandle(client)
		})
	}
}

// controlTimeout bounds one conversation on the control socket.
const controlTimeout = 30 * time.Second

func (d *tunDevice) Done() <-chan struct{} { return d.engine.Wait() }

func (d *tunDevice) Close() error {
	if d.controlled != nil {
		d.controlled.Close()
	}
	if d.listener != nil {
		d.listener.Close()
	}
	d.serving.Wait()
	d.engine.Close()
	return nil
}
