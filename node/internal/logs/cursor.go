package logs

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A cursor says how far each ring has been read, by node and service. Clocks play no part in it.
//
// A ring that it does not list is read from its start. So it needs to list only the rings that have had
// an entry for the query, and stays short in a mesh of a thousand workers. Its text is
// node.service.number, with commas between and the number in base 36.
type cursor map[string]map[string]uint64

func (c cursor) set(node, service string, at uint64) {
	if c[node] == nil {
		c[node] = map[string]uint64{}
	}
	c[node][service] = at
}

func (c cursor) String() string {
	var parts []string
	for _, node := range slices.Sorted(maps.Keys(c)) {
		for _, service := range slices.Sorted(maps.Keys(c[node])) {
			parts = append(parts, node+"."+service+"."+strconv.FormatUint(c[node][service], 36))
		}
	}
	return strings.Join(parts, ",")
}

func parseCursor(text string) (cursor, error) {
	c := cursor{}
	if text == "" {
		return c, nil
	}
	for part := range strings.SplitSeq(text, ",") {
		fields := strings.Split(part, ".")
		last := len(fields) - 1
		at, err := strconv.ParseUint(fields[last], 36, 64)
		if err != nil || last < 2 || !hasRing(fields[last-1]) {
			return nil, fmt.Errorf("%.40q is not from an earlier answer", part)
		}
		c.set(strings.Join(fields[:last-1], "."), fields[last-1], at)
	}
	return c, nil
}
