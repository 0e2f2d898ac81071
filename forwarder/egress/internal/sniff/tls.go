package sniff

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"golang.org/x/crypto/cryptobyte"
)

const (
	recordAlert     = 21
	recordHandshake = 22
	recordHeader    = 5
	majorVersion    = 3

	clientHello   = 1
	messageHeader = 4
	serverName    = 0 // the extension, and the one kind of name in it
)

// readTLS joins the records of the first handshake message. A hello may span packets, as
// one with a post-quantum key does, and also records, which is a known way to hide its name.
func readTLS(sent []byte) Opening {
	switch {
	case len(sent) < 2:
		return Opening{}
	case sent[1] != majorVersion:
		return other
	case sent[0] == recordAlert && len(sent) >= recordHeader && !bytes.Equal(sent[3:5], []byte{0, 2}):
		return other
	}
	var message []byte
	for len(sent) >= recordHeader {
		if sent[0] != recordHandshake { // some servers skip a warning, and take the hello after it
			return malformed(TLS)
		}
		end := recordHeader + int(binary.BigEndian.Uint16(sent[3:]))
		if len(sent) < end {
			break
		}
		message, sent = append(message, sent[recordHeader:end]...), sent[end:]
		var body cryptobyte.String
		if len(message) < messageHeader {
			continue
		}
		if message[0] != clientHello {
			return malformed(TLS)
		}
		if rest := cryptobyte.String(message[1:]); rest.ReadUint24LengthPrefixed(&body) {
			return readHello(body)
		}
	}
	return Opening{Protocol: TLS}
}

func readHello(hello cryptobyte.String) Opening {
	const versionAndRandom = 2 + 32
	var session, ciphers, compression, extensions cryptobyte.String
	if !hello.Skip(versionAndRandom) || !hello.ReadUint8LengthPrefixed(&session) ||
		!hello.ReadUint16LengthPrefixed(&ciphers) || !hello.ReadUint8LengthPrefixed(&compression) {
		return malformed(TLS)
	}
	if !hello.Empty() && (!hello.ReadUint16LengthPrefixed(&extensions) || !hello.Empty()) {
		return malformed(TLS)
	}
	var name cryptobyte.String
	for !extensions.Empty() {
		var (
			kind        uint16
			body, names cryptobyte.String
			nameKind    uint8
		)
		if !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&body) {
			return malformed(TLS)
		}
		if kind != serverName {
			continue
		}
		if name != nil || !body.ReadUint16LengthPrefixed(&names) || !body.Empty() ||
			!names.ReadUint8(&nameKind) || nameKind != serverName || !names.ReadUint16LengthPrefixed(&name) || name.Empty() || !names.Empty() {
			return malformed(TLS)
		}
	}
	return Opening{State: Complete, Protocol: TLS, Name: unlessAddress(string(name))}
}

func unlessAddress(host string) string {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		return ""
	}
	return host
}
