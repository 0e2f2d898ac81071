package ktls

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// From linux/tls.h.
const (
	optionTX, optionRX           = 1, 2
	setRecordType, getRecordType = 1, 2
)

// suites lists what a peer may choose: each suite's number in the kernel, and its key size.
var suites = map[uint16]struct {
	cipher  uint16
	keySize int
}{
	tls.TLS_AES_128_GCM_SHA256:       {51, 16},
	tls.TLS_AES_256_GCM_SHA384:       {52, 32},
	tls.TLS_CHACHA20_POLY1305_SHA256: {54, 32},
}

// Attach prepares a TCP connection for [New]. Call it straight after accepting:
// the kernel refuses once the peer's FIN has come. It loads the module, if this process may.
func Attach(conn net.Conn) error {
	err := setOption(conn, unix.SOL_TCP, unix.TCP_ULP, []byte("tls"))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOPROTOOPT) {
		return fmt.Errorf("%w: the tls module is not loaded", ErrUnavailable)
	}
	return err
}

// New gives the kernel the keys of an attached connection whose handshake has just ended.
// Payload for which there is no pipe, or none large enough, is copied after all, and copied is told.
func New(conn net.Conn, keys record.Keys, copied func(n int)) (*Conn, error) {
	if err := install(conn, optionTX, keys.Write); err != nil {
		return nil, err
	}
	if err := install(conn, optionRX, keys.Read); err != nil {
		return nil, err
	}
	return &Conn{sock: socket.New(conn), copied: copied, in: keys.Read.Usage(), out: keys.Write.Usage()}, nil
}

func install(conn net.Conn, direction int, key record.Key) error {
	err := setOption(conn, unix.SOL_TLS, direction, cryptoInfo(key))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("%w: the kernel lacks %s", ErrUnavailable, tls.CipherSuiteName(key.Suite))
	}
	return err
}

// cryptoInfo lays out one of the kernel's tls12_crypto_info structs:
// version, cipher, IV, key, salt, and the number of the next record.
func cryptoInfo(key record.Key) []byte {
	salt, iv := key.IV[:4], key.IV[4:]
	if key.Suite == tls.TLS_CHACHA20_POLY1305_SHA256 {
		salt, iv = nil, key.IV[:]
	}
	info := binary.NativeEndian.AppendUint16(nil, tls.VersionTLS13)
	info = binary.NativeEndian.AppendUint16(info, suites[key.Suite].cipher)
	info = append(append(append(info, iv...), key.Key...), salt...)
	return binary.BigEndian.AppendUint64(info, 0)
}

func setOption(conn net.Conn, level, option int, value []byte) error {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return fmt.Errorf("%w: a %T is not a kernel socket", ErrUnavailable, conn)
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	var errOption error
	err = raw.Control(func(fd uintptr) { errOption = unix.SetsockoptString(int(fd), level, option, string(value)) })
	if err = errors.Join(err, errOption); err != nil {
		return fmt.Errorf("hand the socket to kernel TLS: %w", err)
	}
	return nil
}

// Probe reports whether the kernel can take over a connection, whichever suite its
// peer picks. A missing cipher shows only when keys are set, so it tries each on loopback.
func Probe() error {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return fmt.Errorf("probe kernel TLS: %w", err)
	}
	defer listener.Close()
	for id, suite := range suites {
		if err := probeKey(listener.Addr(), record.Key{Suite: id, Key: make([]byte, suite.keySize)}); err != nil {
			return err
		}
	}
	return nil
}

func probeKey(listener net.Addr, key record.Key) error {
	conn, err := net.Dial("tcp", listener.String()) // the backlog completes it
	if err != nil {
		return fmt.Errorf("probe kernel TLS: %w", err)
	}
	defer conn.Close()
	if err := Attach(conn); err != nil {
		return err
	}
	_, err = New(conn, record.Keys{Read: key, Write: key}, nil)
	return err
}
