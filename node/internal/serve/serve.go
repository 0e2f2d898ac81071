// Package serve runs the node's small HTTP servers for as long as a context lasts.
package serve

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxHeaderWait  = 10 * time.Second
	maxHeaderBytes = 64 << 10
	maxIdle        = 5 * time.Minute // longer than the Go client keeps a connection
	maxFarewell    = 2 * time.Second // for the answers under way when ctx ends
)

// HTTP serves on ln until ctx ends, and returns once every handler has. Requests'
// contexts end with ctx, so that streams stop; no other limit is set on their time.
func HTTP(ctx context.Context, ln net.Listener, handler http.Handler, log *slog.Logger) error {
	var conns, handlers sync.WaitGroup // a hijacked connection ends for the server before its handler does
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlers.Add(1)
			defer handlers.Done()
			handler.ServeHTTP(w, r)
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				conns.Add(1)
			case http.StateClosed, http.StateHijacked:
				conns.Done()
			}
		},
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: maxHeaderWait,
		IdleTimeout:       maxIdle,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { ln.Close() })()
	err := server.Serve(ln)

	farewell, cancel := context.WithTimeout(context.WithoutCancel(ctx), maxFarewell)
	defer cancel()
	_ = server.Shutdown(farewell) // Close deals with whatever it leaves
	server.Close()
	conns.Wait()
	handlers.Wait()
	if ctx.Err() != nil || errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}
