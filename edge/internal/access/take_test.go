package access

import (
	"net/http"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

var places = &dialect.Tokens{Headers: []string{"X-Token"}, Bearer: true, Query: []dialect.QueryToken{{Name: "token"}}}

func always() bool { return true }

// FuzzTake checks that one pass finds every token, and changes nothing where there is none.
func FuzzTake(f *testing.F) {
	f.Add("/a?token=1&b=%zz&token&token=%41", "a=1; "+cookieName+"=x;"+cookieName)
	f.Add("/?mytoken=1&&x=token", "x"+cookieName+"=1")
	f.Fuzz(func(t *testing.T, target, cookies string) {
		h := http.Header{"Cookie": {cookies}}
		creds, rest := Take(h, target, places, always)
		if again, same := Take(h.Clone(), rest, places, always); len(again) > 0 || same != rest {
			t.Errorf("%q with %q became %q with %q, which still holds %v", target, cookies, rest, h, again)
		}
		if len(creds) > 2*maxPerSource {
			t.Errorf("%d tokens would be checked", len(creds))
		}
		if !strings.Contains(target, "token") && rest != target || !strings.Contains(cookies, cookieName) && h.Get("Cookie") != cookies {
			t.Errorf("%q with %q became %q with %q", target, cookies, rest, h)
		}
	})
}

func TestAnyTokenSurvivesBeingACookie(t *testing.T) {
	for _, token := range []string{"plain", "a+b/c==", `semi;colon "quoted", 100% ü`} {
		pair, _, _ := strings.Cut(Token{Source: Query, Text: token}.SetCookie(), ";")
		if creds, _ := Take(http.Header{"Cookie": {pair}}, "/", places, always); len(creds) != 1 || creds[0].Text != token {
			t.Errorf("%q came back as %v", token, creds)
		}
	}
}

func BenchmarkTake(b *testing.B) {
	h, token := http.Header{"Accept": {"*/*"}}, []string{strings.Repeat("t", 32)}
	b.ReportAllocs()
	for b.Loop() {
		h["X-Token"] = token
		Take(h, "/page?a=b", places, always)
	}
}
