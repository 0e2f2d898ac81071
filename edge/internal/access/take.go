// Package access finds the mesh's tokens in an HTTP request, keeps them from the app, and knows
// when a browser's cookie counts. The gate decides what a token opens.
package access

import (
	"encoding/base64"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// maxPerSource bounds the tokens that one request can have checked. Further ones are removed unread.
const maxPerSource = 4

// A Source is where a request carried a token.
type Source uint8

// The places for a token.
const (
	Header Source = iota
	Bearer
	Basic // the password, or the user's name if there is none
	Query
	Cookie
	sources
)

// IsAmbient reports whether a browser adds such a token to a request by itself, whichever page asks. See [CookieCounts].
func (s Source) IsAmbient() bool { return s == Cookie || s == Basic }

// A Token is one that a request showed.
type Token struct {
	Source    Source
	Text      string
	CookieAge time.Duration // of the cookie that a Query token sets; 0 is unlimited
}

// Take appends the tokens of a request to dst. It removes them from the target and
// the headers, but for Authorization, which may be the app's own: see [DropAuthorization].
func Take(dst []Token, r *httpmsg.Request, places *dialect.Tokens) []Token {
	found := collection{tokens: dst}
	kept := r.Header[:0]
	for _, f := range r.Header {
		keep := true
		switch {
		case f.Is("Authorization"):
			if token, ok := authorization(f.Value); ok && places.Bearer {
				found.add(token)
			}
		case f.Is("Cookie"):
			if strings.Contains(f.Value, cookieName) {
				f.Value = takeCookie(f.Value, &found)
				keep = f.Value != ""
			}
		case f.Is("Referer"):
			f.Value = takeQuery(f.Value, places.Query, new(collection))
		case f.Is(places.Kept):
			found.add(Token{Source: Header, Text: f.Value})
		case slices.ContainsFunc(places.Headers, f.Is):
			found.add(Token{Source: Header, Text: f.Value})
			keep = false
		}
		if keep {
			kept = append(kept, f)
		}
	}
	clear(r.Header[len(kept):])
	r.Header = kept
	r.Target = takeQuery(r.Target, places.Query, &found)
	return found.tokens
}

// DropAuthorization removes the Authorization that holds a token.
func DropAuthorization(h *httpmsg.Header, token Token) {
	h.DelFunc(func(f httpmsg.Field) bool {
		if !f.Is("Authorization") {
			return false
		}
		other, ok := authorization(f.Value)
		return ok && other == token
	})
}

func authorization(value string) (Token, bool) {
	scheme, text, _ := strings.Cut(value, " ")
	text = httpmsg.TrimSpace(text)
	if !httpmsg.EqualFold(scheme, "Basic") {
		return Token{Source: Bearer, Text: text}, httpmsg.EqualFold(scheme, "Bearer")
	}
	pair, err := base64.StdEncoding.DecodeString(text)
	user, password, _ := strings.Cut(string(pair), ":")
	if password == "" {
		password = user
	}
	return Token{Source: Basic, Text: password}, err == nil
}

// AwaitsBasicChallenge reports whether a client is one of those that send the credentials in a URL only when
// a 401 asks for Basic. No other is asked, because a browser would show its visitor a password dialog.
func AwaitsBasicChallenge(r *httpmsg.Request) bool {
	agent, _, _ := strings.Cut(r.Header.Get("User-Agent"), "/")
	switch strings.ToLower(agent) {
	case "git", "git-lfs", "jgit", "mercurial", "svn", "wget", "java", "java-http-client", "python-urllib":
		return true
	}
	return false
}

type collection struct {
	tokens []Token
	counts [sources]uint8
}

func (c *collection) add(t Token) {
	if t.Text != "" && c.counts[t.Source] < maxPerSource {
		c.counts[t.Source]++
		c.tokens = append(c.tokens, t)
	}
}

// takeQuery cuts the token parameters out of a URL as text, so that the rest stays byte for byte.
func takeQuery(target string, params []dialect.QueryToken, found *collection) string {
	path, query, ok := strings.Cut(target, "?")
	if !ok || !slices.ContainsFunc(params, func(p dialect.QueryToken) bool { return strings.Contains(query, p.Name) }) {
		return target
	}
	rest := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		name, value, _ := strings.Cut(pair, "=")
		i := slices.IndexFunc(params, func(p dialect.QueryToken) bool { return p.Name == name })
		if i >= 0 {
			found.add(Token{Source: Query, Text: unescape(value), CookieAge: params[i].CookieAge})
		}
		return i >= 0
	})
	if len(rest) == 0 {
		return path
	}
	return path + "?" + strings.Join(rest, "&")
}

// takeCookie returns a Cookie header without the mesh's cookie. A browser trims only spaces and
// tabs. Behind any other space the name has no __Host- prefix, so a sibling's script can set it.
func takeCookie(line string, found *collection) string {
	rest := slices.DeleteFunc(strings.Split(line, ";"), func(pair string) bool {
		name, value, _ := strings.Cut(httpmsg.TrimSpace(pair), "=")
		if name == cookieName {
			found.add(Token{Source: Cookie, Text: unescape(value)})
		}
		return name == cookieName
	})
	return httpmsg.TrimSpace(strings.Join(rest, ";"))
}

// unescape leaves a plus sign alone: no token has a space, and base64 has plus signs.
func unescape(value string) string {
	if plain, err := url.PathUnescape(value); err == nil {
		return plain
	}
	return value
}
