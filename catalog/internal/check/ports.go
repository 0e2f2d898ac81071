package check

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/internal/strictjson"
)

// MaxPorts bounds the entries of one row; all_ports serves more.
const MaxPorts = 256

// A Port is one entry of the ports column, as written.
type Port struct {
	Port       uint16 // 0 for "*"
	TargetPort uint16 // 0 for the same
	Access     string
	Protocol   string
	Host       string
	Origin     string
	User       string
	Wake       *bool
	KeepsAwake *bool
}

// Target is the port that the app listens on; 0 for "*".
func (p Port) Target() uint16 { return cmp.Or(p.TargetPort, p.Port) }

// Ports checks and reads the ports column, given as compact JSON.
func Ports(text string) ([]Port, string) {
	if len(text) > MaxJSON {
		return nil, tooLong
	}
	ports, ok := plainPorts(text)
	if !ok {
		var entries []json.RawMessage
		if !strings.HasPrefix(text, "[") || json.Unmarshal([]byte(text), &entries) != nil {
			return nil, "must be a JSON array of port numbers or objects"
		}
		if err := strictjson.Check(text); err != nil {
			return nil, err.Error()
		}
		ports = make([]Port, len(entries))
		for i, entry := range entries {
			if reason := ports[i].read(entry); reason != "" {
				return nil, fmt.Sprintf("entry %d: %s", i+1, reason)
			}
		}
	}
	if len(ports) > MaxPorts {
		return nil, fmt.Sprintf("must list at most %d ports; all_ports serves every one", MaxPorts)
	}
	for i, p := range ports {
		if slices.ContainsFunc(ports[:i], func(q Port) bool { return q.Port == p.Port }) {
			return nil, fmt.Sprintf("entry %d: its port is listed twice", i+1)
		}
	}
	return ports, ""
}

// plainPorts reads the common case, an array of numbers, without reflection.
func plainPorts(text string) (ports []Port, ok bool) {
	if len(text) < 2 || text[0] != '[' || text[len(text)-1] != ']' {
		return nil, false
	}
	if text == "[]" {
		return nil, true
	}
	for word := range strings.SplitSeq(text[1:len(text)-1], ",") {
		number, ok := portNumber(word)
		if !ok {
			return nil, false
		}
		ports = append(ports, Port{Port: number})
	}
	return ports, true
}

func portNumber(word string) (uint16, bool) {
	n, err := strconv.ParseUint(word, 10, 16)
	return uint16(n), err == nil && word[0] != '0'
}

const portRange = "must be a number from 1 to 65535"

func (p *Port) read(entry json.RawMessage) string {
	options := map[string]json.RawMessage{"port": entry}
	if entry[0] == '{' {
		clear(options)
		_ = json.Unmarshal(entry, &options) // it was decoded once as part of the array
	}
	if options["port"] == nil {
		return "port is required"
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if reason := p.set(name, options[name]); reason != "" {
			return name + " " + reason
		}
	}
	switch {
	case p.Port == 0 && entry[0] != '{':
		return "port " + portRange
	case p.Port == 0 && p.TargetPort != 0:
		return `target_port cannot be set for "*"`
	}
	return ""
}

func (p *Port) set(name string, value json.RawMessage) string {
	var ok bool
	switch name {
	case "port":
		if p.Port, ok = portNumber(string(value)); !ok && string(value) != `"*"` {
			return portRange
		}
	case "target_port":
		if p.TargetPort, ok = portNumber(string(value)); !ok {
			return portRange
		}
	case "access":
		return cmp.Or(word(value, &p.Access), OneOf(p.Access, "private", "public", "internal"))
	case "protocol":
		return cmp.Or(word(value, &p.Protocol), OneOf(p.Protocol, "http", "h2c", "https", "tcp", "ssh"))
	case "host":
		return word(value, &p.Host)
	case "origin":
		return word(value, &p.Origin)
	case "user":
		return word(value, &p.User)
	case "wake":
		return flag(value, &p.Wake)
	case "keeps_awake":
		return flag(value, &p.KeepsAwake)
	default:
		return "is no option: use port, target_port, access, protocol, host, origin, user, wake or keeps_awake"
	}
	return ""
}

// word admits nothing that could break out of a header line.
func word(value json.RawMessage, s *string) string {
	if json.Unmarshal(value, s) != nil || *s == "" || len(*s) > 255 || !only(*s, func(c byte) bool { return '!' <= c && c <= '~' }) {
		return "must be a string of 1 to 255 ASCII characters, with no space"
	}
	return ""
}

// flag takes 0 and 1 too, which is how SQLite's json_object spells booleans.
func flag(value json.RawMessage, b **bool) string {
	switch string(value) {
	case "true", "1":
		*b = new(true)
	case "false", "0":
		*b = new(false)
	default:
		return "must be true or false"
	}
	return ""
}
