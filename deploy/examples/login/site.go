package main

import (
	"context"
	"crypto/ed25519"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

const visitLasts = time.Hour

// The form posts to its own URL, so nothing of the query is written into the page.
const form = `<!doctype html><title>Sign in</title>
<form method="post">
<label>Name <input name="name" required></label>
<label>Password <input name="password" type="password" required></label>
<button>Sign in</button>
</form>`

type site struct {
	api               *client.Client
	project, password string
	public            ed25519.PublicKey
	key               ed25519.PrivateKey
}

func newSite(api *client.Client, project, password string) *site {
	public, key, _ := ed25519.GenerateKey(nil) // the system's randomness never fails
	return &site{api, project, password, public, key}
}

var encode = base64.RawURLEncoding.EncodeToString

// register has the edges trust the site's key, and send visitors to it.
func (s *site) register(ctx context.Context, loginURL string) error {
	p, err := s.api.Project(ctx, s.project)
	if err != nil {
		return err
	}
	p.JWTKeys, p.LoginURL = fmt.Appendf(nil, `{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, encode(s.public)), loginURL
	_, err = s.api.PutProject(ctx, p, client.Wait(5*time.Second))
	return err
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A real site has sessions, and here decides whether this user may visit this sandbox.
	user := r.PostFormValue("name")
	if user == "" || subtle.ConstantTimeCompare([]byte(r.PostFormValue("password")), []byte(s.password)) != 1 {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		fmt.Fprint(w, form)
		return
	}
	back, err := s.wayBack(r.Context(), user, r.URL.Query())
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	http.Redirect(w, r, back, http.StatusSeeOther)
}

// wayBack returns the URL that admits a user. Anyone can write the query, so the scheme and host
// come from the sandbox's own URLs, and the JWT is good only for the sandbox that it is sent to.
func (s *site) wayBack(ctx context.Context, user string, query url.Values) (string, error) {
	returnTo, err := url.ParseRequestURI(query.Get("return_to"))
	if err != nil || !strings.HasPrefix(query.Get("return_to"), "/") {
		return "", errors.New("return_to is no path")
	}
	sandbox, err := s.find(ctx, query.Get("sandbox"), query.Get("app"))
	if err != nil {
		return "", err
	}
	port, _ := strconv.Atoi(query.Get("port")) // no sandbox lists port 0
	back, err := url.Parse(sandbox.URLs[port])
	if err != nil || back.Host == "" {
		return "", errors.New("the sandbox does not list that port")
	}
	audience := sandbox.ID + ":" + sandbox.Life
	if query.Get("app") != "" {
		_, domain, _ := strings.Cut(back.Host, ".")
		audience, back.Host = "app:"+s.project+":"+sandbox.App, fmt.Sprintf("%d-%s.%s", port, sandbox.App, domain)
	}
	token := s.sign(map[string]any{"sub": user, "aud": audience, "exp": time.Now().Add(visitLasts).Unix()})
	back.Path, back.RawPath = returnTo.Path, returnTo.RawPath
	back.RawQuery = strings.TrimPrefix(strings.ReplaceAll(returnTo.RawQuery, "#", "%23")+"&sandmesh_token="+token, "&")
	return back.String(), nil
}

// find returns the project's sandbox with that id, or a replica of that app.
func (s *site) find(ctx context.Context, id, app string) (client.Sandbox, error) {
	unknown := errors.New("there is no such sandbox")
	if app == "" {
		sandbox, err := s.api.Get(ctx, id)
		if err != nil || sandbox.Project != s.project {
			return sandbox, unknown
		}
		return sandbox, nil
	}
	for filter := (client.Filter{Project: s.project}); ; {
		page, err := s.api.List(ctx, filter)
		for _, sandbox := range page.Sandboxes {
			if sandbox.App == app {
				return sandbox, nil
			}
		}
		filter.After = page.Next
		if err != nil || page.Next == "" {
			return client.Sandbox{}, unknown
		}
	}
}

func (s *site) sign(claims map[string]any) string {
	payload, _ := json.Marshal(claims) // strings and numbers always marshal
	signed := encode([]byte(`{"alg":"EdDSA","typ":"JWT"}`)) + "." + encode(payload)
	return signed + "." + encode(ed25519.Sign(s.key, []byte(signed)))
}
