package enrol

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/internal/identity"
)

func sampleToken(addr string) Token {
	return Token{Mesh: identity.MeshID{1, 2, 31: 3}, Addr: netip.MustParseAddrPort(addr), secret: secret{4, 15: 5}}
}

func TestTokenSurvivesPasting(t *testing.T) {
	for _, want := range []Token{sampleToken("192.0.2.1:7947"), sampleToken("[2001:db8::1]:443")} {
		text := want.String()
		for _, pasted := range []string{text, text + "\n", "\ufeff" + text + "\r\n", ` "` + text + `" `, text[:40] + "\n  " + text[40:]} {
			if got, err := ParseToken(pasted); err != nil || got != want {
				t.Errorf("ParseToken(%q) = %v, %v", pasted, got, err)
			}
		}
	}
}

func TestBadTokensAreToldApart(t *testing.T) {
	text := sampleToken("192.0.2.1:7947").String()
	for bad, want := range map[string]string{
		"":                                 "not an invite",
		"hunter2":                          "not an invite",
		text[:len(text)-4]:                 "cut short or mistyped",
		text[:30] + "Z" + text[31:]:        "cut short or mistyped",
		strings.Replace(text, "1", "2", 1): "newer sandmesh",
	} {
		if _, err := ParseToken(bad); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseToken(%q): got %v, want %s", bad, err, want)
		}
	}
}

func FuzzParseToken(f *testing.F) {
	f.Add(sampleToken("192.0.2.1:7947").String())
	f.Add(sampleToken("[2001:db8::1]:443").String() + "\n")
	f.Add(tokenPrefix)
	f.Fuzz(func(t *testing.T, text string) {
		token, err := ParseToken(text)
		if err != nil {
			return
		}
		if again, err := ParseToken(token.String()); err != nil || again != token || !token.Addr.IsValid() {
			t.Errorf("%q gives %v, which reads back as %v, %v", text, token, again, err)
		}
	})
}
