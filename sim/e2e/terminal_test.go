package e2e

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/crypto/ssh"
)

// A terminal is a long-lived stream whose far end echoes each line.
type terminal struct {
	io.Writer
	lines *bufio.Reader
	close func() error
}

// echoes checks that the stream still works.
func (t terminal) echoes(text string) error {
	defer time.AfterFunc(patience, func() { _ = t.close() }).Stop()
	if _, err := fmt.Fprintln(t, text); err != nil {
		return err
	}
	line, err := t.lines.ReadString('\n')
	if err != nil {
		return err
	}
	return holds(line, text)
}

// echoSocket is an app that echoes a WebSocket's messages.
func echoSocket(w http.ResponseWriter, r *http.Request) {
	socket, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	conn := websocket.NetConn(context.Background(), socket, websocket.MessageBinary)
	defer conn.Close()
	_, _ = io.Copy(conn, conn) // the client checks what comes back
}

func (m *mesh) webSocket(client *http.Client, url string) terminal {
	m.t.Helper()
	socket, _, err := websocket.Dial(m.t.Context(), url, &websocket.DialOptions{HTTPClient: client})
	check(m.t, err)
	m.t.Cleanup(func() { _ = socket.CloseNow() })
	conn := websocket.NetConn(m.t.Context(), socket, websocket.MessageBinary)
	return terminal{conn, bufio.NewReader(conn), socket.CloseNow}
}

// shell publishes a sandbox whose SSH server echoes its shell's input, and logs in to it through an edge.
func (m *mesh) shell(edge, worker *member) terminal {
	m.t.Helper()
	_, private, err := ed25519.GenerateKey(nil)
	check(m.t, err)
	key, err := ssh.NewSignerFromKey(private)
	check(m.t, err)
	box, err := worker.AddSandbox("sshd")
	check(m.t, err)
	ln, err := box.Listen(m.t.Context(), "tcp", net.JoinHostPort(box.Addr.String(), "0"))
	check(m.t, err)
	m.t.Cleanup(func() { ln.Close() })
	go serveEchoShell(ln, key)

	keys, err := json.Marshal([]string{strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key.PublicKey())))})
	check(m.t, err)
	m.sandmesh(worker, "sql", fmt.Sprintf(
		`INSERT INTO sandboxes (id, worker, target, ports, ssh_keys) VALUES ('box', '%s', '%s', '[{"port": %d, "protocol": "ssh"}]', '%s')`,
		worker.Name, box.Addr, ln.Addr().(*net.TCPAddr).Port, keys))

	var session *ssh.Session
	eventually(m.t, func() error {
		conn, err := m.visitor.DialContext(m.t.Context(), "tcp", edge.ListenAddr("edge.ssh"))
		if err != nil {
			return err
		}
		m.t.Cleanup(func() { conn.Close() })
		config := &ssh.ClientConfig{User: "box", Auth: []ssh.AuthMethod{ssh.PublicKeys(key)}, HostKeyCallback: ssh.InsecureIgnoreHostKey()}
		client, channels, requests, err := ssh.NewClientConn(conn, "edge", config)
		if err == nil {
			session, err = ssh.NewClient(client, channels, requests).NewSession()
		}
		return err
	})
	stdin, err := session.StdinPipe()
	check(m.t, err)
	stdout, err := session.StdoutPipe()
	check(m.t, err)
	check(m.t, session.Shell())
	return terminal{stdin, bufio.NewReader(stdout), session.Close}
}

// serveEchoShell serves one login at a time, with any key.
func serveEchoShell(ln net.Listener, hostKey ssh.Signer) {
	config := &ssh.ServerConfig{PublicKeyCallback: func(ssh.ConnMetadata, ssh.PublicKey) (*ssh.Permissions, error) { return nil, nil }}
	config.AddHostKey(hostKey)
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		_, channels, requests, err := ssh.NewServerConn(conn, config)
		if err != nil {
			continue
		}
		go ssh.DiscardRequests(requests)
		for offer := range channels {
			if channel, requests, err := offer.Accept(); err == nil {
				go func() {
					for request := range requests {
						_ = request.Reply(true, nil)
					}
				}()
				_, _ = io.Copy(channel, channel) // the client checks what comes back
			}
		}
	}
}

// webSocketRoundTrip echoes one message, and returns the outcome as [post] would, with the app's Sandbox header.
func webSocketRoundTrip(ctx context.Context, client *http.Client, url string) string {
	ctx, cancel := context.WithTimeout(ctx, client.Timeout)
	defer cancel()
	socket, resp, err := websocket.Dial(ctx, url, &websocket.DialOptions{HTTPClient: client})
	if err != nil {
		return err.Error()
	}
	defer func() { _ = socket.CloseNow() }()
	if err := socket.Write(ctx, websocket.MessageBinary, []byte("ping")); err != nil {
		return err.Error()
	}
	_, echo, err := socket.Read(ctx)
	if err != nil {
		return err.Error()
	}
	return "200 OK " + resp.Header.Get("Sandbox") + " " + string(echo)
}
