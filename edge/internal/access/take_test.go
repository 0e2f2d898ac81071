package access

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

var places = &dialect.Tokens{Headers: []string{"X-Token"}, Bearer: true, Query: []dialect.QueryToken{{Name: "token"}}}

func withCookies(target, cookies string) *httpmsg.Request {
	return &httpmsg.Request{Target: target, Header: httpmsg.Header{{Name: "Cookie", Value: cookies}}}
}

// FuzzTake checks that one pass finds every token, and changes nothing where there is none.
func FuzzTake(f *testing.F) {
	f.Add("/a?token=1&b=%zz&token&token=%41", "a=1; "+cookieName+"=x;"+cookieName)
	f.Add("/?mytoken=1&&x=token", "x"+cookieName+"=1")
	f.Fuzz(func(t *testing.T, target, cookies string) {
		r := withCookies(target, cookies)
		tokens := Take(nil, r, places)
		rest, left := r.Target, r.Header.Get("Cookie")
		if again := Take(nil, r, places); len(again) > 0 || r.Target != rest {
			t.Errorf("%q with %q became %q with %q, which still holds %v", target, cookies, rest, left, again)
		}
		if len(tokens) > 2*maxPerSource {
			t.Errorf("%d tokens would be checked", len(tokens))
		}
		if !strings.Contains(target, "token") && rest != target || !strings.Contains(cookies, cookieName) && left != cookies {
			t.Errorf("%q with %q became %q with %q", target, cookies, rest, left)
		}
	})
}

// FuzzDropCookieDomain checks that no spelling leaves a Domain behind, and that the cookie itself is untouched.
func FuzzDropCookieDomain(f *testing.F) {
	f.Add("a=1;\tdOmAiN = .mesh.test ;Path=/;Domain=mesh%2etest;domain")
	f.Add("Domain=x; Secure")
	f.Fuzz(func(t *testing.T, line string) {
		got := DropCookieDomain(line, func(string) bool { return false })
		parts := strings.Split(got, ";")
		if pair, _, _ := strings.Cut(line, ";"); httpmsg.TrimSpace(pair) != httpmsg.TrimSpace(parts[0]) {
			t.Errorf("%q became %q", line, got)
		}
		if slices.ContainsFunc(parts[1:], func(attribute string) bool {
			name, _, _ := strings.Cut(attribute, "=")
			return httpmsg.EqualFold(httpmsg.TrimSpace(name), "domain")
		}) {
			t.Errorf("%q became %q", line, got)
		}
	})
}

func TestAnyTokenSurvivesBeingACookie(t *testing.T) {
	for _, token := range []string{"plain", "a+b/c==", `semi;colon "quoted", 100% ü`} {
		pair, _, _ := strings.Cut(Token{Source: Query, Text: token}.SetCookie(), ";")
		if tokens := Take(nil, withCookies("/", pair), places); len(tokens) != 1 || tokens[0].Text != token {
			t.Errorf("%q came back as %v", token, tokens)
		}
	}
}
