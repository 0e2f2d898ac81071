// Package config reads and writes sandmesh.toml. A key's value comes from the
// environment, else the file, else its default. docs/reference/config.md lists the keys.
package config

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/internal/policy"
)

// Config is one node's settings. An empty listen address turns that listener
// off, and port 0 takes any free port.
type Config struct {
	Region    string
	Advertise netip.Addr
	Bind      netip.Addr // invalid for all addresses

	OutboundOnly bool // a worker that accepts no connection; Advertise is then invalid

	Gossip struct {
		Port, PeerPort uint16
		Seeds          []netip.AddrPort
	}
	Backhaul struct {
		Mode string
		Port uint16
		MTU  int // 0 leaves it to the mode
	}
	Forwarder struct {
		Port     uint16
		KTLS     string
		Networks []netip.Prefix // none leaves it to the host's routes
	}
	Edge struct {
		HTTPS, HTTP, SSH, DNS                 string
		Health                                string
		EgressPort                            uint16
		HTTPMode                              string
		HTTP2                                 bool
		PublicIPs, AnycastIPs                 []netip.Addr
		TrustedProxies                        []netip.Prefix
		WakeTimeout                           time.Duration
		AccessLog                             string
		MaxConnections, MaxSandboxConnections int
		MaxMemory                             int64 // in bytes; 0 leaves it to the host's size
	}
	Egress struct {
		Networks, Private []netip.Prefix // with no Networks there is no egress service
		Default           string
		Resolvers         []netip.AddrPort // none leaves it to the host's
		CAFile, Log       string
		Port              uint16
	}
	Worker struct {
		Hook        string
		HookTimeout time.Duration
	}
	ACME    struct{ Directory, Email, CAFile, EABKeyID, EABKeyFile string }
	Admin   struct{ Listen string }
	API     struct{ Listen, AuditLog string }
	Webhook struct {
		URL, SecretFile string
		Types           []string
	}
	Usage struct{ Retention *time.Duration } // nil leaves it to the roles
	Stop  struct{ DrainTimeout, HandoverTimeout time.Duration }
	Log   struct{ Level, Format string }
}

// maxEgressRanges bounds the lists that a worker announces to the mesh.
const maxEgressRanges = 64

// EgressWorker is what the keys under egress say of verdicts.
func (c *Config) EgressWorker() policy.Worker {
	return policy.Worker{Networks: c.Egress.Networks, Private: c.Egress.Private, DenyByDefault: c.Egress.Default == "deny"}
}

// A setting binds a key to a field.
type setting struct {
	key     string
	value   value
	initial string // the default, as --set would spell it
}

// settings is the one list of keys, in the order of the file and the manual.
func (c *Config) settings() []setting {
	return []setting{
		{"region", text(&c.Region, ParseLabel), ""},
		{"advertise", text(&c.Advertise, parseReachable), ""},
		{"outbound_only", flag(&c.OutboundOnly), "false"},
		{"bind", text(&c.Bind, parseOptionalAddr), ""},

		{"gossip.port", number(&c.Gossip.Port, parsePort), "7946"},
		{"gossip.peer_port", number(&c.Gossip.PeerPort, parsePort), "7947"},
		{"gossip.seeds", list(&c.Gossip.Seeds, parseAddrPort), ""},

		{"backhaul.mode", text(&c.Backhaul.Mode, oneOf("auto", "kernel", "tun", "netstack", "direct")), "auto"},
		{"backhaul.port", number(&c.Backhaul.Port, parsePort), "51820"},
		{"backhaul.mtu", number(&c.Backhaul.MTU, parseMTU), "0"},

		{"forwarder.port", number(&c.Forwarder.Port, parsePort), "7443"},
		{"forwarder.ktls", text(&c.Forwarder.KTLS, oneOf("require", "off")), "require"},
		{"forwarder.networks", list(&c.Forwarder.Networks, parseNetwork), ""},

		{"edge.https", text(&c.Edge.HTTPS, parseListen), ":443"},
		{"edge.http", text(&c.Edge.HTTP, parseListen), ":80"},
		{"edge.http2", flag(&c.Edge.HTTP2), "true"},
		{"edge.http_mode", text(&c.Edge.HTTPMode, oneOf("redirect", "serve")), "redirect"},
		{"edge.ssh", text(&c.Edge.SSH, parseListen), ""},
		{"edge.dns", text(&c.Edge.DNS, parseListen), ""},
		{"edge.health", text(&c.Edge.Health, parseListen), ""},
		{"edge.egress_port", number(&c.Edge.EgressPort, parsePort), "7445"},
		{"edge.public_ips", list(&c.Edge.PublicIPs, parseReachable), ""},
		{"edge.anycast_ips", list(&c.Edge.AnycastIPs, parseReachable), ""},
		{"edge.trusted_proxies", list(&c.Edge.TrustedProxies, parseNetwork), ""},
		{"edge.wake_timeout", text(&c.Edge.WakeTimeout, parseDuration), "30s"},
		{"edge.max_connections", number(&c.Edge.MaxConnections, parseCount), "65536"},
		{"edge.max_sandbox_connections", number(&c.Edge.MaxSandboxConnections, parseCount), "8192"},
		{"edge.max_memory", text(&c.Edge.MaxMemory, parseMemory), ""},
		{"edge.access_log", text(&c.Edge.AccessLog, parsePath), ""},

		{"egress.networks", list(&c.Egress.Networks, parseNetwork), ""},
		{"egress.port", number(&c.Egress.Port, parsePort), "7444"},
		{"egress.default", text(&c.Egress.Default, oneOf("allow", "deny")), "allow"},
		{"egress.private", list(&c.Egress.Private, parseNetwork), ""},
		{"egress.resolvers", list(&c.Egress.Resolvers, parseResolver), ""},
		{"egress.ca_file", text(&c.Egress.CAFile, parsePath), ""},
		{"egress.log", text(&c.Egress.Log, parsePath), ""},

		{"worker.hook", text(&c.Worker.Hook, parsePath), ""},
		{"worker.hook_timeout", text(&c.Worker.HookTimeout, parseDuration), "1m"},

		{"acme.directory", text(&c.ACME.Directory, parseHTTPSURL), ""},
		{"acme.email", text(&c.ACME.Email, parseEmail), ""},
		{"acme.ca_file", text(&c.ACME.CAFile, parsePath), ""},
		{"acme.eab_key_id", text(&c.ACME.EABKeyID, parsePath), ""},
		{"acme.eab_key_file", text(&c.ACME.EABKeyFile, parsePath), ""},

		{"admin.listen", text(&c.Admin.Listen, parseListen), "127.0.0.1:7900"},
		{"api.listen", text(&c.API.Listen, parseListen), ""},
		{"api.audit_log", text(&c.API.AuditLog, parsePath), ""},

		{"webhook.url", text(&c.Webhook.URL, parseWebURL), ""},
		{"webhook.secret_file", text(&c.Webhook.SecretFile, parsePath), ""},
		{"webhook.types", list(&c.Webhook.Types, parsePath), ""},

		{"usage.retention", text(&c.Usage.Retention, parseRetention), ""},

		{"stop.drain_timeout", text(&c.Stop.DrainTimeout, parseDuration), "30s"},
		{"stop.handover_timeout", text(&c.Stop.HandoverTimeout, parseDuration), "24h"},

		{"log.level", text(&c.Log.Level, oneOf("debug", "info", "warn", "error")), "info"},
		{"log.format", text(&c.Log.Format, oneOf("text", "json")), "text"},
	}
}

func defaults() *Config {
	c := new(Config)
	for _, s := range c.settings() {
		if s.initial == "" {
			continue
		}
		if err := s.value.set(s.initial); err != nil {
			panic("default of " + s.key + ": " + err.Error())
		}
	}
	return c
}

// complete checks what no single key can, and fills the defaults that depend on other keys.
func (c *Config) complete() error {
	if c.OutboundOnly {
		c.Advertise = netip.Addr{}
	}
	switch {
	case c.Region == "":
		return errors.New(`region is not set: add a line such as region = "ams" above the first [section]`)
	case !c.Advertise.IsValid() && !c.OutboundOnly:
		return errors.New(`advertise is not set: add a line such as advertise = "192.0.2.1" above the first [section]`)
	case (c.ACME.EABKeyID == "") != (c.ACME.EABKeyFile == ""):
		return errors.New("only one of acme.eab_key_id and acme.eab_key_file is set: set both, or neither")
	case c.Webhook.URL != "" && c.Webhook.SecretFile == "":
		return errors.New("webhook.url is set and webhook.secret_file is not: name a file that holds the output of `openssl rand -base64 32`")
	case c.Egress.Default == "deny" && len(c.Egress.Networks) == 0:
		return errors.New("egress.default is deny and egress.networks is not set, so nothing would be denied: list the sandboxes' networks there")
	case len(c.Egress.Networks) > maxEgressRanges || len(c.Egress.Private) > maxEgressRanges:
		return fmt.Errorf("egress.networks and egress.private may each have %d entries: list wider networks", maxEgressRanges)
	case c.Gossip.Port != 0 && c.Gossip.Port == c.Gossip.PeerPort:
		return errors.New("gossip.port and gossip.peer_port are the same: change one")
	case !c.OutboundOnly && c.Bind.IsValid() && !c.Bind.IsUnspecified() && c.Bind.Is4() != c.Advertise.Is4():
		return errors.New("one of bind and advertise is IPv4 and the other IPv6: change one, or leave bind empty")
	}
	if len(c.Edge.PublicIPs) == 0 && !c.OutboundOnly {
		c.Edge.PublicIPs = []netip.Addr{c.Advertise}
	}
	return nil
}
