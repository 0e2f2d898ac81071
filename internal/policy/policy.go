// Package policy reads outbound policies, and judges what a sandbox may reach.
//
// It does no I/O. The catalog uses it to check a row, a worker to enforce the row, an
// edge to check the worker's word, and `sandmesh explain` to say why, so all four agree.
package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/internal/strictjson"
)

// The limits of one policy.
const (
	MaxSize    = 16 << 10 // bytes of JSON
	MaxRules   = 512      // in each of allow and deny
	MaxSecrets = 32
)

// A Policy is the egress column of a sandbox or a project. Readers share it, so it must not be changed.
type Policy struct {
	DenyByDefault bool
	Allow, Deny   []Rule // deny wins
	Secrets       []string
	Report        bool // let through what the rules would refuse
}

// Parse reads a policy. The text of an error begins with the field that is wrong.
func Parse(text string) (*Policy, error) {
	if len(text) > MaxSize {
		return nil, errors.New("must be at most 16 KiB of JSON")
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal([]byte(text), &fields) != nil || fields == nil {
		return nil, errors.New(`must be a JSON object such as {"default": "deny", "allow": ["pypi.org"]}`)
	}
	if err := strictjson.Check(text); err != nil {
		return nil, err
	}
	p := new(Policy)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if err := p.set(name, fields[name]); err != nil {
			return nil, err
		}
	}
	if fields["default"] == nil {
		return nil, errors.New(`default: is required: "deny" or "allow"`)
	}
	return p, nil
}

func (p *Policy) set(field string, value json.RawMessage) (err error) {
	switch field {
	case "default":
		p.DenyByDefault, err = choice(value, "allow", "deny")
	case "mode":
		if string(value) != "null" {
			p.Report, err = choice(value, "enforce", "report")
		}
	case "allow":
		p.Allow, err = list(value, MaxRules, func(s string) (Rule, error) { return parseRule(s, false) })
	case "deny":
		p.Deny, err = list(value, MaxRules, func(s string) (Rule, error) { return parseRule(s, true) })
	case "secrets":
		p.Secrets, err = list(value, MaxSecrets, func(s string) (string, error) { return s, CheckSecretName(s) })
	default:
		return fmt.Errorf("%.40q is no field: use default, allow, deny, secrets or mode", field)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", field, err)
	}
	return nil
}

// choice reads one of two words, and reports whether it is the second.
func choice(value json.RawMessage, no, yes string) (bool, error) {
	var word string
	if json.Unmarshal(value, &word) != nil || word != no && word != yes {
		return false, fmt.Errorf("must be %q or %q", no, yes)
	}
	return word == yes, nil
}

func list[T any](value json.RawMessage, limit int, parse func(string) (T, error)) ([]T, error) {
	var entries []string
	if json.Unmarshal(value, &entries) != nil {
		return nil, errors.New("must be an array of strings")
	}
	if len(entries) > limit {
		return nil, fmt.Errorf("may have %d entries", limit)
	}
	var parsed []T
	for i, entry := range entries {
		v, err := parse(entry)
		if err != nil {
			return nil, fmt.Errorf("entry %d, %.80q, %w", i+1, entry, err)
		}
		parsed = append(parsed, v)
	}
	return parsed, nil
}

// CheckSecretName says what a secret's name must be, if it is not that.
func CheckSecretName(name string) error {
	odd := func(c rune) bool { return c > 'z' || !isNameByte(byte(c)) }
	if name == "" || len(name) > maxLabel || name[0] == '-' || strings.ContainsFunc(name, odd) {
		return errors.New("must be 1 to 63 of a-z, 0-9, hyphens and underscores, with no hyphen first")
	}
	return nil
}
