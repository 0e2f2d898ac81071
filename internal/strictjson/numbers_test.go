package strictjson

import (
	"encoding/json"
	"reflect"
	"testing"
)

var respelt = map[string]string{
	`[300.0, 3e2, 3.0E+02, 3000e-1, -1.5e1, 0.0]`: `[300, 300, 300, 300, -15, 0]`,
	`9007199254740993.0`:                          `9007199254740993`,
	`{"3e2": "\"3e2", "a\\": 3e2}`:                `{"3e2": "\"3e2", "a\\": 300}`,
	`[300.5, 3e-2, 300.000000000000000000001]`:    `[300.5, 3e-2, 300.000000000000000000001]`,
	`[1e19, 1e999999999, 03e2, 3e]`:               `[1e19, 1e999999999, 03e2, 3e]`,
}

func TestOnlyNumbersThatAreWholeAreRespelt(t *testing.T) {
	for text, want := range respelt {
		if got := string(WholeNumbers([]byte(text))); got != want {
			t.Errorf("%s became %s, want %s", text, got, want)
		}
	}
}

func FuzzWholeNumbers(f *testing.F) {
	for text := range respelt {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var before, after any
		got := WholeNumbers(text)
		if json.Unmarshal(text, &before) == nil && (json.Unmarshal(got, &after) != nil || !reflect.DeepEqual(before, after)) {
			t.Errorf("%s became %s", text, got)
		}
	})
}
