package record

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/crypto/chacha20poly1305"
)

const ivSize = 12

// A Key protects one direction of a connection, from record 0 on.
type Key struct {
	Suite uint16 // one of crypto/tls's three TLS 1.3 suites
	Key   []byte
	IV    [ivSize]byte
	Limit uint64 // how many bytes it may protect; 0 is any number
}

// Keys are all that is needed to carry on a connection after its handshake.
type Keys struct{ Read, Write Key }

// Client shakes hands as a client. On failure the caller still owns raw.
func Client(ctx context.Context, raw net.Conn, config *tls.Config) (*Conn, tls.ConnectionState, error) {
	log, state, err := handshake(ctx, raw, config, tls.Client)
	if err != nil {
		return nil, state, err
	}
	keys, err := expandKeys(state.CipherSuite, log.server, log.client)
	if err != nil {
		return nil, state, err
	}
	conn, err := New(raw, keys)
	return conn, state, err
}

// Accept shakes hands as a server, and reads no byte beyond the handshake.
// The keys are for [New], or for the kernel.
func Accept(ctx context.Context, raw net.Conn, config *tls.Config) (Keys, tls.ConnectionState, error) {
	log, state, err := handshake(ctx, raw, config, tls.Server)
	if err != nil {
		return Keys{}, state, err
	}
	keys, err := expandKeys(state.CipherSuite, log.client, log.server)
	return keys, state, err
}

func handshake(ctx context.Context, raw net.Conn, config *tls.Config, side func(net.Conn, *tls.Config) *tls.Conn) (*keyLog, tls.ConnectionState, error) {
	log := new(keyLog)
	config = config.Clone()
	config.KeyLogWriter = log
	config.MinVersion = tls.VersionTLS13
	config.SessionTicketsDisabled = true // a ticket would use up record 0
	conn := side(&recordAtATime{Conn: raw}, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, tls.ConnectionState{}, fmt.Errorf("TLS handshake: %w", err)
	}
	return log, conn.ConnectionState(), nil
}

// recordAtATime keeps crypto/tls from reading ahead, into the records behind the handshake.
type recordAtATime struct {
	net.Conn
	header [headerSize]byte
	unread []byte // of header
	left   int    // of the current record's body
}

func (r *recordAtATime) Read(p []byte) (int, error) {
	if len(r.unread) == 0 && r.left == 0 {
		if _, err := io.ReadFull(r.Conn, r.header[:]); err != nil {
			return 0, err
		}
		r.unread, r.left = r.header[:], int(binary.BigEndian.Uint16(r.header[3:]))
	}
	if len(r.unread) > 0 {
		n := copy(p, r.unread)
		r.unread = r.unread[n:]
		return n, nil
	}
	n, err := r.Conn.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, err
}

// keyLog catches one connection's traffic secrets, which crypto/tls writes a line at a time.
type keyLog struct{ client, server []byte }

func (k *keyLog) Write(line []byte) (n int, err error) {
	if fields := bytes.Fields(line); len(fields) == 3 {
		switch string(fields[0]) {
		case "CLIENT_TRAFFIC_SECRET_0":
			k.client, err = hex.AppendDecode(nil, fields[2])
		case "SERVER_TRAFFIC_SECRET_0":
			k.server, err = hex.AppendDecode(nil, fields[2])
		}
	}
	return len(line), err
}

func expandKeys(suite uint16, readSecret, writeSecret []byte) (Keys, error) {
	read, errRead := expandKey(suite, readSecret)
	write, errWrite := expandKey(suite, writeSecret)
	return Keys{read, write}, errors.Join(errRead, errWrite)
}

// expandKey is RFC 8446, section 7.3.
func expandKey(suite uint16, secret []byte) (Key, error) {
	hash, keySize, limit := sha256.New, 32, uint64(gcmLimit)
	switch suite {
	case tls.TLS_AES_128_GCM_SHA256:
		keySize = 16
	case tls.TLS_AES_256_GCM_SHA384:
		hash = sha512.New384
	case tls.TLS_CHACHA20_POLY1305_SHA256:
		limit = 0
	default:
		return Key{}, fmt.Errorf("unknown cipher suite %s", tls.CipherSuiteName(suite))
	}
	if len(secret) == 0 {
		return Key{}, errors.New("crypto/tls logged no traffic secret")
	}
	expand := func(label string, size int) ([]byte, error) {
		info := append(append([]byte{0, byte(size), byte(len(label))}, label...), 0)
		return hkdf.Expand(hash, secret, string(info), size)
	}
	key, errKey := expand("tls13 key", keySize)
	iv, errIV := expand("tls13 iv", ivSize)
	if err := errors.Join(errKey, errIV); err != nil {
		return Key{}, err
	}
	return Key{Suite: suite, Key: key, IV: [ivSize]byte(iv), Limit: limit}, nil
}

func (k Key) half() (half, error) {
	if k.Suite == tls.TLS_CHACHA20_POLY1305_SHA256 {
		aead, err := chacha20poly1305.New(k.Key)
		return half{aead: aead, iv: k.IV, usage: k.Usage()}, err
	}
	block, err := aes.NewCipher(k.Key)
	if err != nil {
		return half{}, err
	}
	aead, err := cipher.NewGCM(block)
	return half{aead: aead, iv: k.IV, usage: k.Usage()}, err
}
