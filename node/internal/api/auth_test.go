package api

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestAnAdmittedRequestIsRecheckedAgainstTheClock(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		check(t, n.Store.RaiseLevel(n.ctx))
		now := time.Now()
		auth := authenticator{n.Store, func() time.Time { return now }}
		made, err := n.CreateScopedAPIKey(n.ctx, client.APIKey{Name: "ci", Expires: now.Add(time.Hour).UnixMilli()})
		check(t, err)

		onSocket := httptest.NewRequest(http.MethodGet, "/v1/events", nil)
		onSocket.Header.Set("Authorization", "Bearer "+made.Key)
		key, err := auth.authenticate(onSocket)
		check(t, err)
		remote := onSocket.WithContext(context.WithValue(n.ctx, keyContext{}, key))

		now = now.Add(time.Hour - time.Millisecond)
		check(t, auth.recheck(remote))
		now = now.Add(time.Millisecond)
		wantCode(t, auth.recheck(remote), client.CodeUnauthorized)
		check(t, auth.recheck(onSocket)) // no key admitted it
	})
}
