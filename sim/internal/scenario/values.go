package scenario

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"
)

// A Duration is a length of time, zero or more.
type Duration struct{ time.Duration }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error {
	if err := (*Offset)(d).UnmarshalText(text); err != nil {
		return err
	}
	if d.Duration < 0 {
		return errors.New("this time must be zero or more")
	}
	return nil
}

// An Offset is a length of time that may be negative.
type Offset Duration

var leadingDays = regexp.MustCompile(`^([-+]?)(\d{1,5})d(\d.*)?$`)

// UnmarshalText reads what [time.ParseDuration] does, with days, and with room for spaces.
func (o *Offset) UnmarshalText(raw []byte) (err error) {
	text := string(raw)
	for _, unit := range []string{"ns", "us", "µs", "ms", "s", "m", "h", "d"} {
		text = strings.ReplaceAll(strings.ReplaceAll(text, " "+unit, unit), unit+" ", unit)
	}
	if m := leadingDays.FindStringSubmatch(text); m != nil {
		days, _ := strconv.Atoi(m[2]) // digits, by the pattern
		text = fmt.Sprintf("%s%dh%s", m[1], 24*days, m[3])
	}
	if o.Duration, err = time.ParseDuration(text); err != nil {
		// A bare number comes here too, and the decoder finds its line only from this kind of error.
		return unstable.NewParserError(raw, `a time needs its unit, as in "40ms", "5s" or "1h30m"`)
	}
	return nil
}

// Names is a list of nodes and regions.
type Names []string

// UnmarshalText takes a single name without brackets.
func (n *Names) UnmarshalText(text []byte) error {
	*n = Names{string(text)}
	return nil
}

// A Cell is a value in a query's result, as text.
type Cell string

// UnmarshalText takes a number, and spells it as a query's result does.
func (c *Cell) UnmarshalText(text []byte) error {
	*c = Cell(text)
	if n, err := strconv.ParseInt(string(text), 0, 64); err == nil {
		*c = Cell(fmt.Sprint(n))
	} else if x, err := strconv.ParseFloat(string(text), 64); err == nil {
		*c = Cell(fmt.Sprint(x))
	}
	return nil
}
