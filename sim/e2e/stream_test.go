package e2e

import (
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/http"
)

// noise returns the same n incompressible bytes on every call.
func noise(n int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), n) }

// summary is a stream's length and checksum.
func summary(r io.Reader) string {
	sum := crc32.NewIEEE()
	n, err := io.CopyBuffer(sum, struct{ io.Reader }{r}, make([]byte, 256<<10))
	return fmt.Sprintf("%d bytes, crc %08x, error %v", n, sum.Sum32(), err)
}

// A gate holds a stream open until the test lets it go on.
type gate chan struct{}

func (g gate) Read([]byte) (int, error) {
	<-g
	return 0, io.EOF
}

// halting reads as noise(n), but stops halfway until the gate is closed.
func halting(n int64, g gate) io.Reader {
	all := noise(n)
	return io.MultiReader(io.LimitReader(all, n/2), g, all)
}

// transfers is an app that sends halting noise on /down, summarises the body of /up, and greets otherwise.
func transfers(size int64, halfway gate) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", says("hello"))
	mux.HandleFunc("/down", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.CopyBuffer(struct{ io.Writer }{w}, halting(size, halfway), make([]byte, 256<<10)) // the client checks what arrived
	})
	mux.HandleFunc("/up", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, summary(r.Body)) })
	return mux
}

// download starts a GET, and delivers the summary of its body when that has ended.
func (m *mesh) download(client *http.Client, url string) <-chan string {
	m.t.Helper()
	resp, err := client.Get(url)
	check(m.t, err)
	result := make(chan string, 1)
	go func() {
		defer resp.Body.Close()
		result <- summary(resp.Body)
	}()
	return result
}
