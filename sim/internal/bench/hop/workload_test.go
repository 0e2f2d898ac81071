package hop

import (
	"bytes"
	"slices"
	"testing"
)

func TestOnlyTheWholeBodyPasses(t *testing.T) {
	const size, record = 2 * period, 16 << 10
	var sent bytes.Buffer
	if err := writeBody(&sent, size); err != nil {
		t.Fatal(err)
	}
	body := sent.Bytes()
	if err := checkBody(bytes.NewReader(body), size); err != nil {
		t.Error(err)
	}
	for fault, got := range map[string][]byte{
		"a wrong last byte":   append(slices.Clone(body[:size-1]), ^body[size-1]),
		"a lost last byte":    body[:size-1],
		"a repeated record":   slices.Concat(body[:record], body[:size-record]),
		"two swapped records": slices.Concat(body[record:2*record], body[:record], body[2*record:]),
	} {
		if checkBody(bytes.NewReader(got), size) == nil {
			t.Errorf("a body with %s passed", fault)
		}
	}
}
