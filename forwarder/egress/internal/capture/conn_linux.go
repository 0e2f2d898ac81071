package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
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

// addOwnedTable spells out its transaction, because the library sends no flags with a table.
func (c *conn) addOwnedTable(table *nftables.Table) error {
	const flagOwner = 2 // NFT_TABLE_F_OWNER
	attributes := netlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.String(unix.NFTA_TABLE_NAME, table.Name)
	attributes.Uint32(unix.NFTA_TABLE_FLAGS, flagOwner)
	encoded, err := attributes.Encode()
	if err != nil {
		return err
	}
	subsystem := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = c.socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: subsystem},
		{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create},
			Data:   append([]byte{byte(table.Family), unix.NFNETLINK_V0, 0, 0}, encoded...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: subsystem},
	})
	if err == nil {
		_, err = c.socket.Receive()
	}
	return err
}
