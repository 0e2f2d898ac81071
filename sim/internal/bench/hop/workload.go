package hop

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
)

const (
	chunk = 256 << 10 // of each read and write, at both ends
	// period is the length of the pattern that bodies repeat. It is prime, so a
	// lost or swapped record cannot leave the rest in step.
	period = 1_000_003
)

// pattern holds one period and then its first chunk again, so that any chunk is one slice.
var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, period, period+chunk)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return append(b, b[:chunk]...)
})

func writeBody(w io.Writer, size int64) error {
	for at := int64(0); at < size; at += chunk {
		if _, err := w.Write(pattern()[at%period:][:min(chunk, size-at)]); err != nil {
			return err
		}
	}
	return nil
}

func checkBody(r io.Reader, size int64) error {
	buf := make([]byte, min(chunk, size))
	for at := int64(0); at < size; {
		n, err := r.Read(buf)
		if !bytes.Equal(buf[:n], pattern()[at%period:][:n]) {
			return fmt.Errorf("wrong bytes after %d", at)
		}
		at += int64(n)
		if err != nil && at < size {
			return fmt.Errorf("the body ended after %d of %d bytes: %w", at, size, err)
		}
	}
	return nil
}

// ServeApp checks the body of a request for /N, and answers with N bytes. It is
// leaner than net/http's server, so that more of the machine is left to the hop.
func ServeApp(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			for in := bufio.NewReader(conn); answer(in, conn) == nil; {
			}
		}()
	}
}

func answer(in *bufio.Reader, out io.Writer) error {
	request, err := http.ReadRequest(in)
	if err != nil {
		return err
	}
	size, err := strconv.ParseInt(strings.TrimPrefix(request.URL.Path, "/"), 10, 64)
	if err := errors.Join(err, checkBody(request.Body, request.ContentLength)); err != nil {
		fmt.Fprintf(out, "HTTP/1.1 400 %s\r\nContent-Length: 0\r\n\r\n", strconv.Quote(err.Error()))
		return err
	}
	if _, err := fmt.Fprintf(out, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", size); err != nil {
		return err
	}
	return writeBody(out, size)
}

// Exchange sends one request with a body of up bytes, and takes one of down bytes. Every byte is checked.
func Exchange(conn net.Conn, up, down int64) error {
	if _, err := fmt.Fprintf(conn, "POST /%d HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n", down, up); err != nil {
		return err
	}
	if err := writeBody(conn, up); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.ContentLength != down {
		return fmt.Errorf("the answer was %s, with %d bytes", response.Status, response.ContentLength)
	}
	return checkBody(response.Body, down)
}
