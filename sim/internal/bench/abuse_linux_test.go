package bench

import (
	"io"
	"strings"
	"testing"
)

func TestNoAbuseBreaksASmallEdgesBounds(t *testing.T) {
	var out strings.Builder
	if err := benchAbuse(t.Context(), Options{Quick: true, Out: &out, Log: io.Discard}); err != nil {
		t.Errorf("%v\n%s", err, &out)
	}
}
