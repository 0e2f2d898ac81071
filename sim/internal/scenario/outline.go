package scenario

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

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

// keyOf names the value at path for a message.
func keyOf(path string) string {
	parts := strings.Split(path, ".")
	for i, part := range slices.Backward(parts) {
		if _, err := strconv.Atoi(part); err == nil {
			continue
		}
		if i < len(parts)-1 {
			return "this entry of " + part
		}
		return part
	}
	return path
}

// An outline is which keys a file sets, and on which lines. Only the syntax tree knows that.
//
// It is drawn before the file is decoded, and follows no key that the format lacks. So the decoder,
// whose cost grows with the square of a table's keys and of a key's parts, never sees many of either.
type outline struct {
	*faults
	lineEnds []uint32
	headers  map[string]int // how many [[path]] headers there have been
	tables   []place        // in the file's order
}

// A place is a path in the file, and the type that is decoded from there. That is nil below an unknown key.
type place struct {
	path string
	into reflect.Type
}

// outline fills in the scenario's lines, and checks its keys. It leaves a syntax error to the decoder.
func (f *faults) outline(file []byte) {
	o := outline{faults: f, headers: map[string]int{}}
	for offset, b := range file {
		if b == '\n' {
			o.lineEnds = append(o.lineEnds, uint32(offset))
		}
	}
	var parser unstable.Parser
	parser.Reset(file)
	top := place{into: reflect.TypeFor[Scenario]()}
	for table := top; parser.NextExpression(); {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			o.value(o.key(table, node), node.Value())
		} else {
			table = o.key(top, node)
		}
	}
	if len(f.found) == 0 && parser.Error() == nil { // else what seems to be missing is probably misspelt
		for _, table := range o.tables {
			o.checkComplete(table)
		}
	}
}

// key follows a header's or an assignment's key.
func (o *outline) key(at place, node *unstable.Node) place {
	for parts := node.Key(); at.into != nil && parts.Next(); {
		name := strings.ToLower(string(parts.Node().Data)) // as the decoder matches them
		keys, types := keysOf(at.into)
		at = place{path: join(at.path, name)}
		i := slices.Index(keys, name)
		if i >= 0 {
			at.into = types[i]
		}
		o.note(at, parts.Node())
		switch {
		case i < 0:
			o.add(at.path, "unknown key %.60q: %s", name, suggest(name, keys))
		case node.Kind == unstable.ArrayTable && parts.IsLast():
			o.headers[at.path]++
		case node.Kind == unstable.Table && parts.IsLast() && at.into.Kind() == reflect.Slice:
			o.add(at.path, "%s must be a list of tables, each under [[%s]]", name, at.path)
			return place{}
		}
		if n := o.headers[at.path]; n > 0 {
			at = at.entry(n - 1)
			o.note(at, parts.Node())
		}
	}
	return at
}

func (o *outline) value(at place, node *unstable.Node) {
	if at.into == nil {
		return
	}
	number := node.Kind == unstable.Integer || node.Kind == unstable.Float
	switch kind := at.into.Kind(); {
	case number && (kind == reflect.Int || kind == reflect.Float64) && bytes.ContainsAny(node.Data[:1], "-n"), number && string(node.Data) == "+nan":
		o.add(at.path, "%s must be a number, zero or more", keyOf(at.path))
	case node.Kind == unstable.Array && at.into == reflect.TypeFor[Names]() && node.Child() == nil:
		o.add(at.path, "%s must be a node or a region, or a list of them", keyOf(at.path))
	}
	for i, children := 0, node.Children(); children.Next(); i++ {
		if child := children.Node(); child.Kind == unstable.KeyValue {
			o.value(o.key(at, child), child.Value())
		} else {
			o.note(at.entry(i), child)
			o.value(at.entry(i), child)
		}
	}
}

func (o *outline) note(at place, node *unstable.Node) {
	if o.scenario.Has(at.path) || node.Raw.Length == 0 {
		return
	}
	before, _ := slices.BinarySearch(o.lineEnds, node.Raw.Offset)
	o.scenario.lines[at.path] = before + 1
	if at.into != nil && at.into.Kind() == reflect.Struct {
		o.tables = append(o.tables, at)
	}
}

// checkComplete requires a table's keys that are tagged "required", and exactly one of those tagged "action".
func (o *outline) checkComplete(table place) {
	missing := slices.DeleteFunc(tagged(table.into, "required"), func(key string) bool { return o.scenario.Has(join(table.path, key)) })
	actions, given := tagged(table.into, "action"), o.scenario.actions(table.path, table.into)
	switch name := keyOf(table.path); {
	case len(missing) > 0:
		o.add(table.path, "%s lacks %s", name, strings.Join(missing, " and "))
	case len(given) > 1:
		o.add(table.path, "%s has both %s and %s: give each a step of its own", name, given[0], given[1])
	case len(given) == 0 && len(actions) > 0:
		o.add(table.path, "%s needs one of %s", name, strings.Join(actions, ", "))
	}
}

// actions returns the keys tagged "action" that the table at path sets.
func (s *Scenario) actions(path string, table reflect.Type) []string {
	return slices.DeleteFunc(tagged(table, "action"), func(key string) bool { return !s.Has(join(path, key)) })
}

// entry is the i-th element of a list.
func (p place) entry(i int) place {
	if p.into == nil || p.into.Kind() != reflect.Slice {
		return place{path: join(p.path, i)} // the decoder refuses it
	}
	return place{join(p.path, i), p.into.Elem()}
}

// keysOf returns a table's keys, and what each is decoded into.
func keysOf(table reflect.Type) (keys []string, types []reflect.Type) {
	if table.Kind() != reflect.Struct {
		return nil, nil
	}
	for field := range table.Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("toml"), ",")
		if field.Type.Kind() == reflect.Pointer {
			field.Type = field.Type.Elem()
		}
		if key != "" {
			keys, types = append(keys, key), append(types, field.Type)
		}
	}
	return keys, types
}

func tagged(table reflect.Type, option string) (keys []string) {
	for field := range table.Fields() {
		if key, ok := strings.CutSuffix(field.Tag.Get("toml"), ","+option); ok {
			keys = append(keys, key)
		}
	}
	return keys
}
