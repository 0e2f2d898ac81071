// Package access finds the mesh's tokens in an HTTP request, keeps them from the app, and knows
// when a browser's cookie counts. The gate decides what a token opens.
package access

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

// maxPerSource bounds the tokens that one request can have checked. Further ones are removed unread.
const maxPerSource = 4

// A Source is where a request carried a token.
type Source uint8

// The places for a token.
const (
	Header Source = iota
	Bearer
	Query
	Cookie
	sources
)

// A Token is one that a request showed.
type Token struct {
	Source    Source
	Text      string
	CookieAge time.Duration // of the cookie that a Query token sets; 0 is unlimited
}

// Take returns the tokens of a request, and its target without them. It removes
// them from the headers, but for a Bearer token, which may be the app's own: see
// [DropBearer]. The cookie is returned only if cookieCounts says so.
func Take(h http.Header, target string, places *dialect.Tokens, cookieCounts func() bool) ([]Token, string) {
	var found collection
	for _, name := range places.Headers {
		if values, ok := h[name]; ok {
			for _, value := range values {
				found.add(Header, value, 0)
			}
			delete(h, name)
		}
	}
	for _, value := range h[places.Kept] {
		found.add(Header, value, 0)
	}
	for _, value := range h["Authorization"] {
		if token, ok := bearerToken(value); ok && places.Bearer {
			found.add(Bearer, token, 0)
		}
	}
	target = takeQuery(target, places.Query, &found)
	for i, referer := range h["Referer"] {
		h["Referer"][i] = takeQuery(referer, places.Query, new(collection))
	}
	if tokens := takeCookie(h); len(tokens) > 0 && cookieCounts() {
		for _, token := range tokens {
			found.add(Cookie, token, 0)
		}
	}
	return found.tokens, target
}

// DropBearer removes one Bearer token from the headers.
func DropBearer(h http.Header, token string) {
	keep(h, "Authorization", slices.DeleteFunc(h["Authorization"], func(value string) bool {
		other, ok := bearerToken(value)
		return ok && other == token
	}))
}

func bearerToken(value string) (string, bool) {
	scheme, token, _ := strings.Cut(value, " ")
	return strings.TrimSpace(token), strings.EqualFold(scheme, "Bearer")
}

type collection struct {
	tokens []Token
	counts [sources]uint8
}

func (c *collection) add(source Source, token string, cookieAge time.Duration) {
	if token != "" && c.counts[source] < maxPerSource {
		c.counts[source]++
		c.tokens = append(c.tokens, Token{source, token, cookieAge})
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
			found.add(Query, unescape(value), params[i].CookieAge)
		}
		return i >= 0
	})
	if len(rest) == 0 {
		return path
	}
	return path + "?" + strings.Join(rest, "&")
}

// takeCookie removes the mesh's cookie, and returns its values.
func takeCookie(h http.Header) (tokens []string) {
	// A browser trims only these. Behind any other space the name has no __Host- prefix, so a sibling's script can set it.
	const blanks = " \t"
	lines := h["Cookie"]
	for i, line := range lines {
		if !strings.Contains(line, cookieName) {
			continue
		}
		rest := slices.DeleteFunc(strings.Split(line, ";"), func(pair string) bool {
			name, value, _ := strings.Cut(strings.Trim(pair, blanks), "=")
			if name == cookieName {
				tokens = append(tokens, unescape(value))
			}
			return name == cookieName
		})
		lines[i] = strings.Trim(strings.Join(rest, ";"), blanks)
	}
	if len(tokens) > 0 {
		keep(h, "Cookie", slices.DeleteFunc(lines, func(line string) bool { return line == "" }))
	}
	return tokens
}

// unescape leaves a plus sign alone: no token has a space, and base64 has plus signs.
func unescape(value string) string {
	if plain, err := url.PathUnescape(value); err == nil {
		return plain
	}
	return value
}

func keep(h http.Header, name string, values []string) {
	if len(values) == 0 {
		delete(h, name)
	} else {
		h[name] = values
	}
}
