package wg

import (
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// This is the part of wireguard-go's control protocol that peers need. wgctrl speaks
// it only to a socket in /var/run, which a process without root cannot make.

func formatPeers(peers []wgtypes.PeerConfig) string {
	var text strings.Builder
	for _, p := range peers {
		fmt.Fprintf(&text, "public_key=%x\n", p.PublicKey[:])
		if p.Remove {
			text.WriteString("remove=true\n")
		}
		if p.Endpoint != nil {
			fmt.Fprintf(&text, "endpoint=%s\n", p.Endpoint)
		}
		if p.ReplaceAllowedIPs {
			text.WriteString("replace_allowed_ips=true\n")
		}
		for _, allowed := range p.AllowedIPs {
			fmt.Fprintf(&text, "allowed_ip=%s\n", &allowed)
		}
		if p.PersistentKeepaliveInterval != nil {
			fmt.Fprintf(&text, "persistent_keepalive_interval=%d\n", *p.PersistentKeepaliveInterval/time.Second)
		}
	}
	return text.String()
}

func parsePeers(text string) (peers []wgtypes.Peer, err error) {
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if key == "public_key" {
			peers = append(peers, wgtypes.Peer{})
		}
		if len(peers) == 0 {
			continue // the device's own settings come first
		}
		if err := parseSetting(&peers[len(peers)-1], key, value); err != nil {
			return nil, fmt.Errorf("read a peer's %s: %w", key, err)
		}
	}
	return peers, nil
}

func parseSetting(p *wgtypes.Peer, key, value string) (err error) {
	number := func() (n int64) {
		n, err = strconv.ParseInt(value, 10, 64)
		return n
	}
	switch key {
	case "public_key":
		var raw []byte
		if raw, err = hex.DecodeString(value); err == nil {
			p.PublicKey, err = wgtypes.NewKey(raw)
		}
	case "endpoint":
		var at netip.AddrPort
		at, err = netip.ParseAddrPort(value)
		p.Endpoint = net.UDPAddrFromAddrPort(at)
	case "allowed_ip":
		var allowed *net.IPNet
		if _, allowed, err = net.ParseCIDR(value); err == nil {
			p.AllowedIPs = append(p.AllowedIPs, *allowed)
		}
	case "last_handshake_time_sec":
		p.LastHandshakeTime = time.Unix(number(), 0)
	case "persistent_keepalive_interval":
		p.PersistentKeepaliveInterval = time.Duration(number()) * time.Second
	case "rx_bytes":
		p.ReceiveBytes = number()
	case "tx_bytes":
		p.TransmitBytes = number()
	}
	return err
}
