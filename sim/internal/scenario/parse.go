package scenario

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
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
	s := &Scenario{
		Name: name, Probe: Duration{time.Second}, lines: lines{},
		Network: Network{LocalDelay: Duration{250 * time.Microsecond}, Window: defaultWindow},
	}
	f := &faults{scenario: s}
	f.outline(file)
	if version := declaredVersion(file); version > formatVersion {
		return nil, s.Refuse("version", fmt.Sprintf("the file has version %d and this build reads %d: upgrade sandmesh-sim", version, formatVersion))
	}
	if len(f.found) > 0 {
		return nil, f.err()
	}
	if err := toml.Unmarshal(file, s); err != nil {
		return nil, decodeError(name, file, err)
	}
	// The steps rely on the mesh, and would only echo its faults.
	for _, stage := range []func(){f.checkMesh, f.checkSteps} {
		stage()
		if len(f.found) > 0 {
			return nil, f.err()
		}
	}
	return s, nil
}

// declaredVersion reads the version alone, since the rest of a newer file may make no sense here.
func declaredVersion(file []byte) int {
	var parser unstable.Parser
	parser.Reset(file)
	for parser.NextExpression() && parser.Expression().Kind == unstable.KeyValue {
		node := parser.Expression()
		if key := node.Key(); key.Next() && string(key.Node().Data) == "version" {
			version, _ := strconv.Atoi(string(node.Value().Data)) // the decoder refuses what is no number
			return version
		}
	}
	return 0
}

var wrongType = regexp.MustCompile(`^cannot decode TOML (.*?) into .*`)

func decodeError(name string, file []byte, err error) error {
	message := wrongType.ReplaceAllString(strings.TrimPrefix(err.Error(), "toml: "), "this key takes no $1")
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
