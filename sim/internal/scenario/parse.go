package scenario

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/sandmesh/sandmesh/internal/typed"
)

// maxFaults is how many of a file's faults are reported at once.
const maxFaults = 10

// Parse reads a scenario. Its error has a line for each fault: name:line: what is wrong.
func Parse(name string, file []byte) (*Scenario, error) {
	if len(file) > maxFileSize {
		return nil, fmt.Errorf("%s: a scenario may be at most %d MiB: use count or load in place of many steps", name, maxFileSize>>20)
	}
	file = typed.Text(file)
	var tree map[string]any
	if err := toml.Unmarshal(file, &tree); err != nil {
		return nil, syntaxError(name, file, err)
	}
	s := &Scenario{Name: name, Probe: time.Second, Network: Network{LocalDelay: 250 * time.Microsecond}, lines: findLines(file)}
	f := &faults{scenario: s}
	if v, _ := tree["version"].(int64); v > formatVersion {
		f.add("version", "the file has version %d and this build reads %d: upgrade sandmesh-sim", v, formatVersion)
		return nil, f.err()
	}
	// Each stage relies on the one before it, and would only echo its faults.
	for _, stage := range []func(){
		func() { f.decode("", tree, reflect.ValueOf(s).Elem(), false) },
		f.checkMesh,
		f.checkSteps,
	} {
		if stage(); len(f.found) > 0 {
			return nil, f.err()
		}
	}
	return s, nil
}

func syntaxError(name string, file []byte, err error) error {
	message := strings.TrimPrefix(err.Error(), "toml: ")
	var syntax *toml.DecodeError
	if !errors.As(err, &syntax) {
		return fmt.Errorf("%s: %s", name, message)
	}
	text := bytes.Split(file, []byte("\n"))
	line, _ := syntax.Position()
	line = min(max(line, 1), len(text))
	if bytes.ContainsRune(text[line-1], '\u00a0') {
		return fmt.Errorf("%s:%d: %.80q has a non-breaking space: type a plain one in its place", name, line, text[line-1])
	}
	return fmt.Errorf(`%s:%d: %s, in %.80q: a scenario is TOML, with text and times in straight quotes, as in at = "5s"`,
		name, line, message, text[line-1])
}

// Refuse reports that the value at a path, such as "anycast", cannot be played, with its line.
func (s *Scenario) Refuse(path, why string) error {
	return fmt.Errorf("%s:%d: %s", s.Name, s.lines.of(path), why)
}

// Has reports whether the file sets the key at a path.
func (s *Scenario) Has(path string) bool { return s.lines[path] > 0 }

// faults collects what is wrong with a scenario.
type faults struct {
	scenario *Scenario
	found    []fault
}

type fault struct{ path, text string }

func (f *faults) add(path, format string, args ...any) {
	f.found = append(f.found, fault{path, fmt.Sprintf(format, args...)})
}

func (f *faults) err() error {
	lines := f.scenario.lines
	slices.SortStableFunc(f.found, func(a, b fault) int { return cmp.Compare(lines.of(a.path), lines.of(b.path)) })
	var errs []error
	for _, found := range f.found[:min(len(f.found), maxFaults)] {
		errs = append(errs, f.scenario.Refuse(found.path, found.text))
	}
	if more := len(f.found) - maxFaults; more > 0 {
		errs = append(errs, fmt.Errorf("%s: and %d more", f.scenario.Name, more))
	}
	return errors.Join(errs...)
}

// suggest names the candidate that word may be a slip for, or else the candidates.
func suggest(word string, candidates []string) string {
	const maxListed = 20
	switch nearest, edits := typed.Nearest(strings.ToLower(word), candidates); {
	case len(candidates) == 0:
		return "there is none"
	case edits <= 2 || len(candidates) > maxListed:
		return fmt.Sprintf("did you mean %s?", nearest)
	}
	return "choose from " + strings.Join(candidates, ", ")
}

// lines maps the path of each key and table, such as "steps.3.publish.id", to its line.
type lines map[string]int

// of returns the line of path, or of the nearest thing that holds it.
func (l lines) of(path string) int {
	for path != "" {
		if line, ok := l[path]; ok {
			return line
		}
		path = path[:max(strings.LastIndexByte(path, '.'), 0)]
	}
	return 1
}

func join[K string | int](path string, key K) string {
	return strings.TrimPrefix(fmt.Sprintf("%s.%v", path, key), ".")
}

// findLines walks the syntax tree of a valid file, as only that knows positions.
func findLines(file []byte) lines {
	w := lineWalker{lines: lines{}, tables: map[string]int{}}
	for offset, b := range file {
		if b == '\n' {
			w.lineEnds = append(w.lineEnds, uint32(offset))
		}
	}
	var parser unstable.Parser
	parser.Reset(file)
	for table := ""; parser.NextExpression(); {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			w.value(w.key(table, node), node.Value())
		} else {
			table = w.key("", node)
		}
	}
	return w.lines
}

type lineWalker struct {
	lines    lines
	lineEnds []uint32
	tables   map[string]int // how many [[path]] headers there have been
}

// key notes the line of a header's or an assignment's key, and returns its path.
func (w *lineWalker) key(path string, node *unstable.Node) string {
	for parts := node.Key(); parts.Next(); {
		path = join(path, string(parts.Node().Data))
		w.note(path, parts.Node())
		if node.Kind == unstable.ArrayTable && parts.IsLast() {
			w.tables[path]++
		}
		if n := w.tables[path]; n > 0 {
			path = join(path, n-1)
			w.note(path, parts.Node())
		}
	}
	return path
}

func (w *lineWalker) value(path string, node *unstable.Node) {
	for i, children := 0, node.Children(); children.Next(); i++ {
		if child := children.Node(); child.Kind == unstable.KeyValue {
			w.value(w.key(path, child), child.Value())
		} else {
			w.note(join(path, i), child)
			w.value(join(path, i), child)
		}
	}
}

func (w *lineWalker) note(path string, node *unstable.Node) {
	if _, seen := w.lines[path]; !seen && node.Raw.Length > 0 {
		before, _ := slices.BinarySearch(w.lineEnds, node.Raw.Offset)
		w.lines[path] = before + 1
	}
}
