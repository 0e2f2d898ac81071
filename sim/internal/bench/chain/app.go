package chain

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

const (
	// smallSize is the body of a small request's response.
	smallSize = 100
	chunk     = 256 << 10 // of each bulk read and write
	// period is the length of the pattern that bodies repeat. It is prime, so a
	// lost or swapped record cannot leave the rest in step.
	period = 1_000_003
	// closingPrefix begins a path after whose response the app closes its connection.
	closingPrefix = "closing/"
)

// pattern holds one period and then its first chunk again, so that any chunk is one slice.
var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, period, period+chunk)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return append(b, b[:chunk]...)
})

// serveApp answers a request for /N with N bytes of the pattern, and echoes after one for /socket.
// It parses next to nothing, so that most of the machine is left to the proxies.
func serveApp(listener net.Listener, admit func(net.Conn) bool) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			for in := bufio.NewReaderSize(conn, 2<<10); admit(conn) && answer(in, conn) == nil; {
			}
		}()
	}
}

func answer(in *bufio.Reader, out io.Writer) error {
	line, err := in.ReadSlice('\n')
	_, target, _ := bytes.Cut(line, []byte(" /"))
	target, _, _ = bytes.Cut(target, []byte(" "))
	target, closing := bytes.CutPrefix(target, []byte(closingPrefix))
	post := bytes.HasPrefix(line, []byte("POST"))
	socket := string(target) == "socket"
	size, _ := strconv.ParseInt(string(target), 10, 64) // else no bytes, which no client accepts
	var upload int64
	for err == nil && len(line) > len("\r\n") {
		line, err = in.ReadSlice('\n')
		if name, value, _ := bytes.Cut(line, []byte(":")); post && bytes.EqualFold(name, []byte("Content-Length")) {
			upload, err = strconv.ParseInt(string(bytes.TrimSpace(value)), 10, 64)
		}
	}
	if err == nil && post {
		err = checkUpload(in, int(upload))
	}
	if err != nil {
		return err
	}
	if socket {
		_, err := io.WriteString(out, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		for ; err == nil; _, _ = in.Discard(in.Buffered()) {
			_, err = in.Peek(1)
			if err == nil {
				got, _ := in.Peek(in.Buffered())
				_, err = out.Write(got)
			}
		}
		return err
	}
	first := min(size, smallSize)
	head := append(make([]byte, 0, 256), "HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: "...)
	head = strconv.AppendInt(head, size, 10)
	if closing {
		head = append(head, "\r\nConnection: close"...)
	}
	head = append(head, "\r\n\r\n"...)
	_, err = out.Write(append(head, pattern()[:first]...))
	for at := first; at < size && err == nil; at += chunk {
		_, err = out.Write(pattern()[at%period:][:min(chunk, size-at)])
	}
	if closing {
		return io.EOF
	}
	return err
}

// checkUpload takes a small body that must be the start of the pattern.
func checkUpload(in *bufio.Reader, size int) error {
	got, err := in.Peek(size)
	if err != nil || size == 0 || !bytes.Equal(got, pattern()[:size]) {
		return errors.New("a wrong upload")
	}
	_, err = in.Discard(size)
	return err
}

// checkBody reads size bytes through buf, and compares each with the pattern.
func checkBody(r io.Reader, size int64, buf []byte) error {
	for at := int64(0); at < size; {
		n, err := r.Read(buf[:min(int64(len(buf)), size-at)])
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
