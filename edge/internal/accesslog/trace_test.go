package accesslog

import (
	"regexp"
	"strings"
	"testing"
)

func FuzzTraceparent(f *testing.F) {
	const good = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	for _, seed := range []string{
		good, "", good[:54], good + "-x", "01" + good[2:] + "-x", "01" + good[2:] + "x", "ff" + good[2:], strings.ToUpper(good),
		good[:3] + strings.Repeat("0", 32) + good[35:], good[:36] + strings.Repeat("0", 16) + good[52:],
	} {
		f.Add(seed)
	}
	shape := regexp.MustCompile(`(?s)^([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-.*)?$`)
	invalid := regexp.MustCompile(`(?s)^(ff|00.{54}|..-0{32}|.{36}0{16})`)
	f.Fuzz(func(t *testing.T, value string) {
		var want TraceID
		if parts := shape.FindStringSubmatch(value); parts != nil && !invalid.MatchString(value) {
			copy(want[:], parts[2])
		}
		if got := ParseTraceparent(value); got != want {
			t.Errorf("%q has the trace %q, want %q", value, got, want)
		}
	})
}
