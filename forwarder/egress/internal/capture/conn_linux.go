package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// socketBuffer must hold a whole transaction, and all of its acknowledgements.
	socketBuffer = 64 << 20
	// maxExchange bounds the wait for the kernel's answers.
	maxExchange = 30 * time.Second
)

// A conn is a lasting connection to nftables. Closing one can take as long as a
// grace period of the kernel's, which is too long to pay for each change.
type conn struct {
	*nftables.Conn
	socket *netlink.Conn
}

func dial() (c *conn, err error) {
	c = new(conn)
	c.Conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		return errors.Join(socket.SetReadBuffer(socketBuffer), socket.SetWriteBuffer(socketBuffer))
	}))
	if err != nil {
		return nil, fmt.Errorf("this kernel has no nftables: %w", err)
	}
	return c, nil
}

func (c *conn) extendDeadline() { _ = c.socket.SetDeadline(time.Now().Add(maxExchange)) } // fails only once closed

func (c *conn) close() { _ = c.CloseLasting() }

// Check says what this process lacks to keep the tables, and changes nothing.
func Check() error {
	c, err := dial()
	if err != nil {
		return err
	}
	defer c.close()
	c.extendDeadline()
	if _, err = c.ListTables(); errors.Is(err, os.ErrPermission) {
		return errors.New("it needs CAP_NET_ADMIN to enforce anything: run it as root or by its systemd unit, or give its container --cap-add NET_ADMIN")
	}
	return err
}

// aliveMark is a bit of a packet's mark that says that the service is running.
//
// Datagrams go through the kernel alone, so they would go on leaving, under a policy that nobody
// updates, once the service had died. So each process has one more table, which the kernel deletes with
// the socket that made it. That table sets the bit, and the lasting one, in the very next steps, requires and clears it.
const aliveMark = 1 << 27

// addAliveTable returns the connection that owns the table.
func addAliveTable(name string, networks []netip.Prefix) (*conn, error) {
	c, err := dial()
	if err != nil {
		return nil, err
	}
	c.extendDeadline()
	if err := c.addOwnedTable(name); err != nil {
		c.close()
		return nil, fmt.Errorf("add a table that ends with the process, which needs Linux 5.13: %w", err)
	}
	b := &batch{Conn: c.Conn, networks: networks}
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: name}
	mark := b.hook(table, "alive", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, markPriority)
	mark.fromNetworks(notTCP, setMark(aliveMark, aliveMark))
	if err := c.Flush(); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// addOwnedTable spells out its transaction, because the library sends no flags with a table.
func (c *conn) addOwnedTable(name string) error {
	const flagOwner = 2 // NFT_TABLE_F_OWNER
	attributes := netlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.String(unix.NFTA_TABLE_NAME, name)
	attributes.Uint32(unix.NFTA_TABLE_FLAGS, flagOwner)
	table, err := attributes.Encode()
	if err != nil {
		return err
	}
	subsystem := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = c.socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: subsystem},
		{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create},
			Data:   append([]byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}, table...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: subsystem},
	})
	if err == nil {
		_, err = c.socket.Receive()
	}
	return err
}
