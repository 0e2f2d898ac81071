package adapter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// Prefix begins every label that an adapter reads.
const Prefix = "sandmesh."

const (
	// maxLabel bounds a label's value. It is above the limit of every column.
	maxLabel = 128 << 10
	// maxItems is the node's limit for ports, and for networks. Two bytes of a label make a port of a hundred, so it is checked here too.
	maxItems = 256
)

// Settings are the columns that labels set. Whoever can start a container can write its labels,
// so none of them says where traffic goes, or to which project the row belongs.
type Settings struct {
	Ports       []client.Port
	Access      string
	IdleTimeout int64 // seconds
	Wake        bool
	App         string
	Network     string
	Egress      json.RawMessage
	AllowFrom   []string
	RateLimit   int64

	// TokenSHA256 is the runtime's to fill in. Without it the row keeps a token that it was given by other means.
	TokenSHA256 string
}

// A LabelError names a label that is wrong.
type LabelError struct {
	Label   string
	Problem string
	cause   error
}

func (e *LabelError) Error() string { return e.Label + ": " + e.Problem }
func (e *LabelError) Unwrap() error { return e.cause }

// parsers has an entry for each label, under the name of its column. They check the
// spelling. What a value may be is left to the node, which judges every row in one place.
var parsers = map[string]func(*Settings, string) error{
	"ports":        parsePorts,
	"access":       parseAccess,
	"idle_timeout": parseIdleTimeout,
	"wake":         parseWake,
	"app":          func(s *Settings, v string) error { s.App = v; return nil },
	"network":      func(s *Settings, v string) error { s.Network = v; return nil },
	"egress":       parseEgress,
	"allow_from":   parseAllowFrom,
	"rate_limit":   parseRateLimit,
}

// Labelled reports whether any of the labels is meant for an adapter.
func Labelled(labels map[string]string) bool {
	for key := range labels {
		if isOurs(key) {
			return true
		}
	}
	return false
}

// isOurs takes any case, so that Sandmesh.access is refused rather than overlooked.
func isOurs(key string) bool {
	return len(key) >= len(Prefix) && strings.EqualFold(key[:len(Prefix)], Prefix)
}

// Parse reads an object's labels. One that begins with [Prefix] and is unknown may be a mistyped
// restriction, so it is an error, unless the caller names it as its own. Errors are of the type [*LabelError].
func Parse(labels map[string]string, own ...string) (Settings, error) {
	var s Settings
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if !isOurs(key) || slices.Contains(own, key) {
			continue
		}
		parse, value := parsers[strings.TrimPrefix(key, Prefix)], strings.TrimSpace(strings.TrimPrefix(labels[key], "\ufeff"))
		var err error
		switch {
		case parse == nil:
			key, err = fmt.Sprintf("%.80q", key), fmt.Errorf("is unknown; use %s", strings.Join(known(own), ", "))
		case len(value) > maxLabel:
			err = fmt.Errorf("is longer than %d bytes", maxLabel)
		case value == "": // most likely a variable that was not set
			err = errors.New("is empty; give it a value, or leave it out")
		default:
			err = parse(&s, value)
		}
		if err != nil {
			return Settings{}, &LabelError{Label: key, Problem: err.Error()}
		}
	}
	switch {
	case len(s.Ports) == 0:
		return Settings{}, &LabelError{Label: Prefix + "ports", Problem: "must name a port, such as 8080"}
	case len(s.Ports) > maxItems:
		return Settings{}, &LabelError{Label: Prefix + "ports", Problem: fmt.Sprintf("may name at most %d ports", maxItems)}
	case len(s.AllowFrom) > maxItems:
		return Settings{}, &LabelError{Label: Prefix + "allow_from", Problem: fmt.Sprintf("may name at most %d networks", maxItems)}
	}
	if _, given := labels[Prefix+"wake"]; !given {
		s.Wake = s.IdleTimeout > 0 // or it would sleep for ever
	}
	return s, nil
}

func known(own []string) []string {
	names := slices.Clone(own)
	for column := range parsers {
		names = append(names, Prefix+column)
	}
	slices.Sort(names)
	return names
}

func parsePorts(s *Settings, value string) error {
	if !strings.HasPrefix(value, "[") {
		for item := range strings.SplitSeq(value, ",") {
			number, err := strconv.ParseUint(strings.TrimSpace(item), 10, 16)
			if err != nil || number == 0 {
				return fmt.Errorf(`%.40q is no port: write 3000,8080 or [{"port": 22, "protocol": "ssh"}]`, item)
			}
			s.Ports = append(s.Ports, client.Port{Port: client.PortNumber(number)})
		}
		return nil
	}
	var entries []json.RawMessage
	if err := json.Unmarshal([]byte(value), &entries); err != nil {
		return fmt.Errorf("is not valid JSON: %w", err)
	}
	s.Ports = make([]client.Port, len(entries))
	for i, entry := range entries {
		if err := parsePort(&s.Ports[i], entry); err != nil {
			return fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return nil
}

// parsePort is stricter than a Port's own decoder, which drops an unknown option and takes
// the last of two. Either could lose an "access": "private".
func parsePort(port *client.Port, entry json.RawMessage) error {
	if entry[0] != '{' {
		return port.UnmarshalJSON(entry)
	}
	if err := checkUniqueKeys(entry); err != nil {
		return err
	}
	type options client.Port // without its methods
	decoder := json.NewDecoder(bytes.NewReader(entry))
	decoder.DisallowUnknownFields()
	return decoder.Decode((*options)(port))
}

// checkUniqueKeys looks at the top level of a valid JSON object.
func checkUniqueKeys(object []byte) error {
	decoder, seen := json.NewDecoder(bytes.NewReader(object)), map[string]bool{}
	_, err := decoder.Token()
	for err == nil && decoder.More() {
		var token json.Token
		if token, err = decoder.Token(); err != nil {
			break
		}
		key, _ := token.(string)
		folded := strings.ToLower(strings.ToUpper(key)) // as encoding/json matches fields
		if seen[folded] {
			return fmt.Errorf("has %.40q twice", key)
		}
		seen[folded] = true
		err = decoder.Decode(new(json.RawMessage))
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func parseAccess(s *Settings, value string) error {
	s.Access = strings.ToLower(value)
	if s.Access != client.Public && s.Access != client.Private {
		return fmt.Errorf("must be public or private, not %.40q", value)
	}
	return nil
}

func parseIdleTimeout(s *Settings, value string) error {
	if seconds, err := strconv.ParseUint(value, 10, 63); err == nil {
		s.IdleTimeout = int64(seconds)
		return nil
	}
	length, err := time.ParseDuration(value)
	if err != nil || length < 0 || length%time.Second != 0 {
		return fmt.Errorf("must be whole seconds, such as 300 or 5m, not %.40q", value)
	}
	s.IdleTimeout = int64(length / time.Second)
	return nil
}

func parseWake(s *Settings, value string) (err error) {
	if s.Wake, err = strconv.ParseBool(value); err != nil {
		return fmt.Errorf("must be true or false, not %.40q", value)
	}
	return nil
}

func parseEgress(s *Settings, value string) error {
	var compact bytes.Buffer
	if value[0] != '{' || json.Compact(&compact, []byte(value)) != nil {
		return errors.New(`must be a JSON object, such as {"default": "deny", "allow": ["pypi.org"]}`)
	}
	s.Egress = compact.Bytes()
	return nil
}

func parseAllowFrom(s *Settings, value string) error {
	if !strings.HasPrefix(value, "[") {
		s.AllowFrom = strings.Split(value, ",")
	} else if err := json.Unmarshal([]byte(value), &s.AllowFrom); err != nil {
		return errors.New(`must be networks with commas between them, or an array such as ["198.51.100.0/24"]`)
	}
	for i, item := range s.AllowFrom {
		s.AllowFrom[i] = strings.TrimSpace(item)
		_, errPrefix := netip.ParsePrefix(s.AllowFrom[i])
		_, errAddr := netip.ParseAddr(s.AllowFrom[i])
		if errPrefix != nil && errAddr != nil {
			return fmt.Errorf("%.60q is no network, such as 198.51.100.0/24", item)
		}
	}
	return nil
}

func parseRateLimit(s *Settings, value string) error {
	rate, err := strconv.ParseUint(value, 10, 63)
	if err != nil {
		return fmt.Errorf("must be a number of requests a second, not %.40q", value)
	}
	s.RateLimit = int64(rate)
	return nil
}
