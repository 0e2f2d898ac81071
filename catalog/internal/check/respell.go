package check

import (
	"encoding/json"
	"regexp"
	"strings"

	"github.com/sandmesh/sandmesh/internal/strictjson"
)

// oddPorts matches what a ports column in its one spelling lacks: an escape, a fraction, an exponent, or a protocol in upper case.
var oddPorts = regexp.MustCompile(`\\|\d(\.0+|[eE][-+]?\d+)[],}]|"protocol":"[^"]*[A-Z]`)

// RespellPorts gives compact JSON for the ports column its one spelling. What is no list of ports stays as it is, for [Ports] to refuse.
func RespellPorts(text string) string {
	var entries []any
	if !strings.ContainsAny(text, "{.eE") || !oddPorts.MatchString(text) || strictjson.Check(text) != nil || json.Unmarshal([]byte(text), &entries) != nil {
		return text
	}
	for _, entry := range entries {
		if options, ok := entry.(map[string]any); ok {
			if protocol, ok := options["protocol"].(string); ok {
				options["protocol"] = strings.ToLower(protocol)
			}
		}
	}
	return encode(entries)
}

// StoredPorts reads a ports column that the first release may have stored. That took repeated keys, and
// served the last value while SQL showed the first. The last stands, but a port that either called private is so.
func StoredPorts(text string) string {
	var entries []json.RawMessage
	if !strings.Contains(text, "{") || strictjson.Check(text) == nil || json.Unmarshal([]byte(text), &entries) != nil {
		return text
	}
	for i, entry := range entries {
		if saysPrivate(entry) {
			entry = append(entry[:len(entry)-1:len(entry)-1], `,"access":"private"}`...)
		}
		entries[i] = json.RawMessage(strictjson.Repair(string(entry)))
	}
	return encode(entries)
}

// saysPrivate reports whether an entry is an object that has the access "private", perhaps among others.
func saysPrivate(entry json.RawMessage) bool {
	dec := json.NewDecoder(strings.NewReader(string(entry)))
	if open, _ := dec.Token(); open != json.Delim('{') {
		return false
	}
	for dec.More() {
		var value any
		if key, _ := dec.Token(); dec.Decode(&value) != nil {
			return false
		} else if key == "access" && value == "private" {
			return true
		}
	}
	return false
}

// StoredLabels reads a labels column that the first release may have stored, as [strictjson.Repair] does.
// If that takes it past its limit, what is left of the text is kept as one label.
func StoredLabels(text string) string {
	repaired := strictjson.Repair(text)
	if len(repaired) <= MaxJSON || len(text) > MaxJSON {
		return repaired
	}
	return encode(map[string]string{"truncated": text[:MaxJSON/8]}) // no byte's escape is longer than six
}
