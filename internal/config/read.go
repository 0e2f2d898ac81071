package config

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/sandmesh/sandmesh/internal/typed"
)

// formatVersion is the file's optional `version` key.
const formatVersion = 1

// Load reads the file at path, and then the environment, given as KEY=value.
func Load(path string, environ []string) (*Config, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, file, environ)
}

// Parse is [Load] for a file in memory. The name is for error messages.
func Parse(name string, file []byte, environ []string) (*Config, error) {
	c := defaults()
	r := reader{name: name, settings: c.settings(), lines: map[string]int{}}
	if err := r.read(plainSpaces(typed.Text(file))); err != nil {
		return nil, err
	}
	if err := override(r.settings, environ); err != nil {
		return nil, err
	}
	if err := c.complete(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return c, nil
}

var beforeQuotes = regexp.MustCompile(`(?m)^[^"'\n]+`)

// plainSpaces replaces the no-break spaces that a copy from a web page brings, up to each line's first quote.
func plainSpaces(file []byte) []byte {
	return beforeQuotes.ReplaceAllFunc(file, func(text []byte) []byte { return bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")) })
}

// A reader walks the syntax tree, as only that knows each key's line.
type reader struct {
	name     string
	settings []setting
	parser   unstable.Parser
	lines    map[string]int // where each key was set
	faults   []error
}

// maxFaults is how many of a file's faults are reported at once.
const maxFaults = 10

func (r *reader) read(file []byte) error {
	r.parser.Reset(file)
	section := ""
	for len(r.faults) < maxFaults && r.parser.NextExpression() {
		if node := r.parser.Expression(); node.Kind == unstable.KeyValue {
			r.keyValue(section, node)
		} else {
			section, _ = r.key("", node)
		}
	}
	var syntax *unstable.ParserError
	if err := r.parser.Error(); errors.As(err, &syntax) {
		// The highlight is a tail of the file's array, so capacities give its offset.
		offset := min(max(cap(file)-cap(syntax.Highlight), 0), len(file))
		line := bytes.Count(file[:offset], []byte("\n"))
		r.fault(line+1, fmt.Errorf(`%s, in %.80q: write key = "value", with straight quotes`,
			syntax.Message, bytes.Split(file, []byte("\n"))[line]))
	} else if err != nil {
		return fmt.Errorf("%s: %w", r.name, err)
	}
	return errors.Join(r.faults...)
}

func (r *reader) fault(line int, err error) {
	r.faults = append(r.faults, fmt.Errorf("%s:%d: %w", r.name, line, err))
}

// key returns the full, dotted key of a table or an assignment, and its line.
func (r *reader) key(section string, node *unstable.Node) (key string, line int) {
	key = section
	for parts := node.Key(); parts.Next(); {
		key = strings.TrimPrefix(key+"."+canonical(string(parts.Node().Data)), ".")
		line = r.parser.Shape(parts.Node().Raw).Start.Line
	}
	return key, line
}

func (r *reader) keyValue(section string, node *unstable.Node) {
	key, line := r.key(section, node)
	if node.Value().Kind == unstable.InlineTable {
		for entries := node.Value().Children(); entries.Next(); {
			r.keyValue(key, entries.Node())
		}
		return
	}
	if first, ok := r.lines[key]; ok {
		r.fault(line, fmt.Errorf("%s is already set on line %d: remove one of the two", key, first))
		return
	}
	r.lines[key] = line
	if err := r.assign(key, node.Value()); err != nil {
		r.fault(line, err)
	}
}

func (r *reader) assign(key string, node *unstable.Node) error {
	if key == "version" {
		if string(node.Data) != strconv.Itoa(formatVersion) {
			return fmt.Errorf("the file has version %q and this build reads %d: upgrade sandmesh", node.Data, formatVersion)
		}
		return nil
	}
	s, err := find(r.settings, key)
	if err != nil {
		return err
	}
	text, err := textOf(node, s.value.shape)
	if err == nil {
		err = s.value.set(text)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	return nil
}

// textOf spells a TOML value as --set would.
func textOf(node *unstable.Node, shape shape) (string, error) {
	switch {
	case node.Kind == unstable.String, node.Kind == unstable.Float, node.Kind == unstable.Bool && shape == flagShape:
		return string(node.Data), nil
	case node.Kind == unstable.Integer:
		n, err := strconv.ParseInt(string(node.Data), 0, 64)
		return strconv.FormatInt(n, 10), err
	case node.Kind == unstable.Array && shape == listShape:
		var items []string
		for children := node.Children(); children.Next(); {
			item, err := textOf(children.Node(), textShape)
			if err != nil {
				return "", err
			}
			items = append(items, item)
		}
		return strings.Join(items, ","), nil
	case node.Kind == unstable.Bool:
		return "", errors.New(`true and false mean nothing here: give a value in quotes, such as "off"`)
	}
	return "", errors.New("expected one number, or text in quotes")
}

func canonical(key string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "-", "_")
}

func find(settings []setting, key string) (setting, error) {
	if i := slices.IndexFunc(settings, func(s setting) bool { return s.key == key }); i >= 0 {
		return settings[i], nil
	}
	var keys, sameName []string
	for _, s := range settings {
		keys = append(keys, s.key)
		if lastPart(s.key) == lastPart(key) {
			sameName = append(sameName, s.key)
		}
	}
	if _, edits := typed.Nearest(key, keys); edits > typed.MaxTypo && len(sameName) > 0 {
		keys = sameName // spelled well, in the wrong section
	}
	guess := nearest(key, keys)
	if !strings.Contains(guess, ".") && strings.Contains(key, ".") {
		return setting{}, fmt.Errorf("unknown key %q; did you mean %q? It belongs above the first [section]", key, guess)
	}
	return setting{}, fmt.Errorf("unknown key %q; did you mean %q?", key, guess)
}

func lastPart(key string) string { return key[strings.LastIndexByte(key, '.')+1:] }

func nearest(word string, candidates []string) string {
	guess, _ := typed.Nearest(strings.ToLower(word), candidates)
	return guess
}

// EnvName is the environment variable that overrides a key.
func EnvName(key string) string {
	return "SANDMESH_" + strings.ToUpper(strings.ReplaceAll(key, ".", "_"))
}

// override applies the environment. Other programs use the prefix too, so an
// unknown variable is refused only when it is a slip away from a known one.
func override(settings []setting, environ []string) error {
	var names []string
	for _, s := range settings {
		names = append(names, EnvName(s.key))
	}
	for _, entry := range environ {
		name, text, _ := strings.Cut(entry, "=")
		if !strings.HasPrefix(name, "SANDMESH_") {
			continue
		}
		guess, edits := typed.Nearest(strings.ToUpper(name), names)
		switch {
		case edits == 0:
			if err := settings[slices.Index(names, guess)].value.set(text); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		case edits <= typed.MaxTypo:
			return fmt.Errorf("unknown variable %s in the environment; did you mean %s?", name, guess)
		}
	}
	return nil
}
