package typed

import (
	"fmt"
	"strings"
	"testing"
)

func TestTextKeepsLinesWhateverTheEditor(t *testing.T) {
	for _, file := range []string{
		"é\n\nb", "\ufeffé\r\n\r\nb", "é\r\rb", "é\r\r\n\r\r\nb",
		"\xff\xfe\xe9\x00\n\x00\n\x00b\x00", "\xfe\xff\x00\xe9\x00\n\x00\n\x00b",
	} {
		if got := string(Text([]byte(file))); got != "é\n\nb" {
			t.Errorf("Text(%q) = %q", file, got)
		}
	}
}

func TestOtherEncodingsAreNamedAndNotGuessed(t *testing.T) {
	for file, want := range map[string]string{
		"é \ufffd":         "<nil>",
		"a\r\ncaf\xe9":     "line 2 has the byte 0xe9",
		"\ufeffcaf\xe9":    "line 1 has the byte 0xe9",
		"a\x00\n\x00b\x00": "line 1 has the byte 0x00",
	} {
		if got := fmt.Sprint(CheckUTF8(string(Text([]byte(file))))); !strings.HasPrefix(got, want) {
			t.Errorf("%q gets %s, want %s", file, got, want)
		}
	}
}

func TestNearest(t *testing.T) {
	if word, edits := Nearest("egde", []string{"forwarder", "edge", "backhaul"}); word != "edge" || edits != 2 {
		t.Errorf("got %q at %d edits", word, edits)
	}
}
