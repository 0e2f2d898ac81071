package strictjson

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"
)

func nested(depth int, core string) string {
	return strings.Repeat("[", depth) + core + strings.Repeat("]", depth)
}

var repairs = map[string]string{
	`{"a":{"a":1},"b":[{"a":1},{"a":"\":"}]}`: `{"a":{"a":1},"b":[{"a":1},{"a":"\":"}]}`,
	`{"a":1,"a":12345678901234567890}`:        `{"a":12345678901234567890}`,
	`[{"b":{"a" : 1,"\u0061":"<"}}]`:          `[{"b":{"a":"<"}}]`,
	`{"a":1,"a":`:                             `{"a":1,"a":`,
	nested(MaxDepth, "1"):                     nested(MaxDepth, "1"),
	nested(MaxDepth+2, "1"):                   nested(MaxDepth, `"[[1]]"`),
}

func TestRepairChangesOnlyWhatIsAmbiguous(t *testing.T) {
	for text, want := range repairs {
		if got := Repair(text); got != want || (Check(text) == nil) != (text == want) {
			t.Errorf("%.60s: Check says %v, and Repair gives %.60s", text, Check(text), got)
		}
	}
}

// countKeys counts the keys that are left once Go has read a value.
func countKeys(value any) (n int) {
	switch v := value.(type) {
	case []any:
		for _, element := range v {
			n += countKeys(element)
		}
	case map[string]any:
		for _, element := range v {
			n += 1 + countKeys(element)
		}
	}
	return n
}

func FuzzCheck(f *testing.F) {
	for text := range repairs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		err, repaired := Check(text), Repair(text)
		var value, again any
		if json.Unmarshal([]byte(text), &value) != nil || !utf8.ValidString(text) {
			return
		}
		if json.Unmarshal([]byte(repaired), &again) != nil || Check(repaired) != nil {
			t.Fatalf("the repair is %s", repaired)
		}
		if strings.Count(text, "[")+strings.Count(text, "{") > MaxDepth {
			return
		}
		colons := 0
		for i := 0; i < len(text); i++ {
			switch text[i] {
			case '"':
				i = endOfString(text, i) - 1
			case ':':
				colons++
			}
		}
		if (err == nil) != (colons == countKeys(value)) || !reflect.DeepEqual(value, again) {
			t.Errorf("Check says %v, and Repair gives %s", err, repaired)
		}
	})
}
