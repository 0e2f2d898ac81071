package dashboard

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// A sign-in's token is its expiry, signed by the node, so it needs no storage and
// outlasts a restart. It reaches the page in a URL's fragment, which is sent to no
// server, and the page sends it in a header. A cookie would not do: browsers send
// one to every port of a host, and other ports of localhost may be sandboxes.
const (
	tokenPrefix                   = "smd_"
	tokenPurpose identity.Purpose = "dashboard/1"
	expirySize                    = 8 // Unix seconds, big-endian
	signInLife                    = 24 * time.Hour
)

// SignInPath is the route of the node's socket that answers a POST with a [SignIn].
const SignInPath = "/v1/dashboard"

// A SignIn opens one node's dashboard.
type SignIn struct {
	URL     string `json:"url"`
	Token   string `json:"token"`
	Expires int64  `json:"expires"` // Unix milliseconds
}

// NewSignIn makes a sign-in to the dashboard that a node serves at an address.
func NewSignIn(key identity.PrivateKey, at netip.AddrPort, now time.Time) SignIn {
	if at.Addr().IsUnspecified() {
		at = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port())
	}
	expires := now.Add(signInLife).Truncate(time.Second)
	claim := binary.BigEndian.AppendUint64(nil, uint64(expires.Unix()))
	token := tokenPrefix + base64.RawURLEncoding.EncodeToString(append(claim, key.Sign(tokenPurpose, claim)...))
	return SignIn{URL: "http://" + at.String() + "/#token=" + token, Token: token, Expires: expires.UnixMilli()}
}

// isGood reports whether a token is one that the node signed, and has time left.
func isGood(token string, node identity.Key, now time.Time) bool {
	raw, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(token, tokenPrefix))
	if err != nil || len(raw) != expirySize+ed25519.SignatureSize {
		return false
	}
	claim, signature := raw[:expirySize], raw[expirySize:]
	return node.Verify(tokenPurpose, claim, signature) && now.Unix() < int64(binary.BigEndian.Uint64(claim))
}

// requireSignIn passes on the requests that bear a sign-in's token or an API key.
func (d *Dashboard) requireSignIn(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		switch {
		case token != "" && !strings.HasPrefix(token, tokenPrefix):
			d.config.RequireKey(next).ServeHTTP(w, r)
		case isGood(token, d.config.Key.Public(), d.config.Now()):
			next(w, r)
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			api.WriteError(w, &client.Error{
				Code: client.CodeUnauthorized, Message: "sign in: open the URL that `sandmesh dashboard` prints on this node, or give an API key",
			})
		}
	}
}
