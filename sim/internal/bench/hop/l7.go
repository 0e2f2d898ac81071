package hop

import (
	"context"
	"errors"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
)

// ServeL7 is the last hop that the forwarder replaces: the standard library's reverse
// proxy, with buffers as large as the forwarder's. It takes an address to listen on,
// the app's address, and a PEM file.
func ServeL7(ctx context.Context, args []string) error {
	if len(args) != 3 {
		return errors.New("this is a helper of `bench hop`, which starts it itself")
	}
	app := &url.URL{Scheme: "http", Host: args[1]}
	server := &http.Server{Addr: args[0], Handler: &httputil.ReverseProxy{
		Rewrite:    func(r *httputil.ProxyRequest) { r.SetURL(app) },
		Transport:  &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true, ReadBufferSize: chunk, WriteBufferSize: chunk},
		BufferPool: new(bufferPool),
	}}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	return server.ListenAndServeTLS(args[2], args[2])
}

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Put(b []byte) { p.pool.Put((*[chunk]byte)(b)) }

func (p *bufferPool) Get() []byte {
	if b, ok := p.pool.Get().(*[chunk]byte); ok {
		return b[:]
	}
	return make([]byte, chunk)
}
