package pipe

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type countedConn struct {
	net.Conn
	writes int
}

func (c *countedConn) Write(p []byte) (int, error) {
	c.writes++
	return c.Conn.Write(p)
}

func TestAWriteIsOneCallAndItsEndWaitsForASlowReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		public, key, _ := ed25519.GenerateKey(nil)
		cert, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), public, key)
		if err != nil {
			t.Fatal(err)
		}
		near, far := net.Pipe()
		defer near.Close()
		raw := &countedConn{Conn: near}
		stream := Wrap(raw)
		server := stream.StartTLS(tls.Server, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: key}}})
		data := bytes.Repeat([]byte("x"), BufferSize)
		var sender sync.WaitGroup
		defer sender.Wait()
		sender.Go(func() {
			err := server.Handshake()
			raw.writes = 0
			if err == nil {
				_, err = stream.Write(data)
			}
			if err != nil || raw.writes != 1 {
				t.Errorf("it took %d writes: %v", raw.writes, err)
			}
			if err := stream.CloseWrite(); err != nil {
				t.Errorf("CloseWrite: %v", err)
				near.Close()
			}
		})

		client := tls.Client(far, &tls.Config{InsecureSkipVerify: true})
		got := make([]byte, len(data))
		if _, err := io.ReadFull(client, got); err != nil || !bytes.Equal(got, data) {
			t.Errorf("other bytes arrived: %v", err)
		}
		time.Sleep(time.Minute)
		if rest, err := io.ReadAll(client); err != nil || len(rest) > 0 {
			t.Errorf("the stream ended with %q, %v", rest, err)
		}
	})
}
