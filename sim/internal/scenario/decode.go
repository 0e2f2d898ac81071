package scenario

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// decode stores a TOML value in a field of a scenario. It stands in for the TOML
// library's decoder to report every fault at once, in the format's own words.
func (f *faults) decode(path string, value any, into reflect.Value, signed bool) {
	if into.Kind() == reflect.Pointer {
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	text, isText := value.(string)
	want := "" // what the value should have been
	switch field := into.Addr().Interface().(type) {
	case *time.Duration:
		d, err := parseDuration(text)
		if *field = d; err != nil && value != int64(0) {
			want = `a time with its unit, such as "40ms", "5s" or "1h30m"`
		} else if d < 0 && !signed {
			want = "zero or more"
		}
	case *netip.Addr:
		if *field, _ = netip.ParseAddr(text); !Targets.Contains(*field) {
			want = "an address in " + Targets.String()
		}
	case *Cell:
		*field = Cell(fmt.Sprint(value))
	case *string:
		if _, isText := value.(string); !isText {
			want = "text in quotes"
		} else if *field = text; text == "" {
			want = "filled in"
		}
	case *bool:
		var ok bool
		if *field, ok = value.(bool); !ok {
			want = "true or false"
		}
	case *int:
		n, ok := value.(int64)
		if *field = int(n); !ok || n < 0 {
			want = "a whole number, zero or more"
		}
	case *float64:
		x, ok := value.(float64)
		if n, whole := value.(int64); whole {
			x, ok = float64(n), true
		}
		if *field = x; !ok || x < 0 || math.IsNaN(x) {
			want = "a number, zero or more"
		}
	case *Names:
		if isText {
			value = []any{text}
		}
		if want = f.decodeList(path, value, into); len(*field) == 0 {
			want = "a node or a region, or a list of them"
		}
	default:
		if into.Kind() == reflect.Slice {
			want = f.decodeList(path, value, into)
		} else {
			want = f.decodeTable(path, value, into)
		}
	}
	if want != "" {
		f.add(path, "%s must be %s, not %s", keyOf(path), want, describe(value))
	}
}

// Targets holds every address that a simulated sandbox may have.
var Targets = netip.MustParsePrefix("10.0.0.0/8")

func (f *faults) decodeList(path string, value any, into reflect.Value) (want string) {
	list, ok := value.([]any)
	if !ok && into.Type().Elem().Kind() == reflect.Struct {
		return fmt.Sprintf("a list of tables, each under [[%s]]", path)
	} else if !ok {
		return "a list in [brackets]"
	}
	into.Set(reflect.MakeSlice(into.Type(), len(list), len(list)))
	for i, item := range list {
		f.decode(join(path, i), item, into.Index(i), false)
	}
	return ""
}

// decodeTable fills a struct by its tags. Of the fields tagged "action", exactly
// one must be given; its key goes into the field Kind.
func (f *faults) decodeTable(path string, value any, into reflect.Value) (want string) {
	table, isTable := value.(map[string]any)
	var keys, missing, actions, given []string
	for field, slot := range into.Fields() {
		options := strings.Split(field.Tag.Get("toml"), ",")
		key := options[0]
		if key == "" {
			continue
		}
		keys = append(keys, key)
		item, present := table[key]
		if present {
			f.decode(join(path, key), item, slot, slices.Contains(options, "signed"))
		} else if slices.Contains(options, "required") {
			missing = append(missing, key)
		}
		if slices.Contains(options, "action") {
			if actions = append(actions, key); present {
				given = append(given, key)
			}
		}
	}
	if !isTable {
		return fmt.Sprintf("a table such as { %s = … }", keys[0])
	}
	unknown := slices.DeleteFunc(slices.Sorted(maps.Keys(table)), func(key string) bool { return slices.Contains(keys, key) })
	for _, key := range unknown {
		f.add(join(path, key), "unknown key %q: %s", key, suggest(key, keys))
	}
	switch {
	case len(unknown) > 0: // probably what seems to be missing
	case len(missing) > 0:
		f.add(path, "%s lacks %s", keyOf(path), strings.Join(missing, " and "))
	case len(given) > 1:
		f.add(path, "%s has both %s and %s: give each a step of its own", keyOf(path), given[0], given[1])
	case len(given) == 1:
		into.FieldByName("Kind").SetString(given[0])
	case len(actions) > 0:
		f.add(path, "%s needs one of %s", keyOf(path), strings.Join(actions, ", "))
	}
	return ""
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

func describe(value any) string {
	switch value.(type) {
	case string:
		return fmt.Sprintf("%.60q", value)
	case map[string]any:
		return "a table"
	}
	return fmt.Sprintf("%.60s", fmt.Sprint(value))
}

var leadingDays = regexp.MustCompile(`^([-+]?)(\d{1,5})d(\d.*)?$`)

// parseDuration is [time.ParseDuration] with days, and with room for spaces.
func parseDuration(text string) (time.Duration, error) {
	for _, unit := range []string{"ns", "us", "µs", "ms", "s", "m", "h", "d"} {
		text = strings.ReplaceAll(strings.ReplaceAll(text, " "+unit, unit), unit+" ", unit)
	}
	if m := leadingDays.FindStringSubmatch(text); m != nil {
		days, _ := strconv.Atoi(m[2]) // digits, by the pattern
		text = fmt.Sprintf("%s%dh%s", m[1], 24*days, m[3])
	}
	return time.ParseDuration(text)
}
