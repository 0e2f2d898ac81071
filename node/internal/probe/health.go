package probe

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// Health serves /healthz, which says that the process answers, and /readyz,
// which says that all the services are fit for new clients.
func Health(services func(context.Context) []client.Service) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		var unready []string
		for _, s := range services(r.Context()) {
			if !s.Ready || s.Withdrawn {
				unready = append(unready, s.Name+": "+s.Detail)
			}
		}
		if len(unready) > 0 {
			http.Error(w, strings.Join(unready, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}
