package edge_test

import (
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/edge"
)

func TestWhatAnSSHClientSendsAheadIsChargedUntilItIsRead(t *testing.T) {
	const window, packets, memoryEach = 2 << 20, 2000, 48
	var gateway string
	simulate(t, func(t *testing.T, m *mesh) {
		read := make(chan struct{})
		sshd := m.worker.serveConns(func(conn net.Conn) {
			config := &ssh.ServerConfig{NoClientAuth: true}
			config.AddHostKey(sshUser)
			if _, channels, _, err := ssh.NewServerConn(conn, config); err == nil {
				channel, _, _ := (<-channels).Accept()
				<-read
				_, _ = io.Copy(io.Discard, channel)
			}
		})
		m.publish("box", 0, private("secret"), row{"ports": ports(sshd, `"protocol": "ssh"`)})
		conn, _, _, err := ssh.NewClientConn(must(m.outside.DialContext(t.Context(), "tcp", gateway)), "", &ssh.ClientConfig{
			User: "secret", HostKeyCallback: ssh.InsecureIgnoreHostKey(),
		})
		m.ok(err)
		defer conn.Close()
		channel, _, err := conn.OpenChannel("session", nil)
		m.ok(err)
		charged := func() float64 {
			time.Sleep(2 * time.Second)
			return m.edge.metric("budget_bytes", "")
		}
		before := charged()

		must(channel.Write(make([]byte, window+1))) // which fills the sandbox's window
		charged()
		for range packets {
			must(channel.Write([]byte{0}))
		}
		if more := charged() - before; more < packets*memoryEach {
			t.Errorf("%d packets of one byte are charged with %v bytes", packets, more)
		}
		close(read)
		if more := charged() - before; more > 1000 {
			t.Errorf("%v bytes are still charged", more)
		}
	}, func(m *mesh, cfg *edge.Config) {
		host, addr := m.newHost()
		cfg.SSH, _ = m.listen(host, addr, 22)
		gateway = cfg.SSH.Addr().String()
	})
}
