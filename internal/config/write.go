package config

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
)

// Render returns a file that holds the given assignments, each KEY=VALUE; of two
// for one key the later counts. Every other key is there as a comment, with its default.
func Render(assignments []string) ([]byte, error) {
	c := defaults()
	settings := c.settings()
	given := map[string]string{}
	for _, assignment := range assignments {
		key, text, ok := strings.Cut(assignment, "=")
		if !ok {
			return nil, fmt.Errorf("%q has no value: write KEY=VALUE, or KEY= to turn a listener off", assignment)
		}
		s, err := find(settings, canonical(key))
		if err != nil {
			return nil, err
		}
		text = strings.TrimSpace(text)
		if text == `""` {
			text = "" // as the file spells it, from a shell that kept the quotes
		}
		if err := s.value.set(text); err != nil {
			return nil, fmt.Errorf("%s: %w", s.key, err)
		}
		given[s.key] = text
	}
	if err := c.complete(); err != nil {
		return nil, err
	}

	var file bytes.Buffer
	fmt.Fprintf(&file, "# Settings of one sandmesh node. Commented lines show the defaults.\nversion = %d\n", formatVersion)
	current := ""
	for _, s := range settings {
		if section, _, ok := strings.Cut(s.key, "."); ok && section != current {
			fmt.Fprintf(&file, "\n[%s]\n", section)
			current = section
		}
		if text, ok := given[s.key]; ok {
			fmt.Fprintf(&file, "%s = %s\n", lastPart(s.key), literal(s.value.shape, text))
		} else {
			fmt.Fprintf(&file, "# %s = %s\n", lastPart(s.key), literal(s.value.shape, s.initial))
		}
	}
	return file.Bytes(), nil
}

// literal writes a valid value in TOML. No valid value holds a control
// character, and for all others Go's quoting is TOML's.
func literal(shape shape, text string) string {
	switch shape {
	case numberShape:
		n, _ := strconv.Atoi(text) // checked by the key's parser
		return strconv.Itoa(n)
	case flagShape:
		return strings.ToLower(strings.TrimSpace(text))
	case listShape:
		items := splitList(text)
		for i, item := range items {
			items[i] = strconv.Quote(item)
		}
		return "[" + strings.Join(items, ", ") + "]"
	}
	return strconv.Quote(text)
}
