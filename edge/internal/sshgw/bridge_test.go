package sshgw

import (
	"context"
	"crypto/ed25519"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/internal/vnet"
)

// The gateway as a whole is tested with OpenSSH, in package edge. These are the things that OpenSSH will not do.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// connected returns the two ends of a new SSH connection.
func connected(t *testing.T) (client, server peer) {
	host := vnet.New(1).Host(netip.MustParseAddr("10.0.0.1"))
	l := must(host.Listen(t.Context(), "tcp", "10.0.0.1:22"))
	defer l.Close()
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))))
	near := must(host.DialContext(t.Context(), "tcp", l.Addr().String()))
	far := must(l.Accept())
	accepted := make(chan peer)
	go func(conn net.Conn) {
		c, channels, requests, err := ssh.NewServerConn(conn, config)
		accepted <- peer{must(c, err), channels, requests, new(backlog)}
	}(far)
	c, channels, requests, err := ssh.NewClientConn(near, "", &ssh.ClientConfig{HostKeyCallback: ssh.InsecureIgnoreHostKey()})
	return peer{must(c, err), channels, requests, new(backlog)}, <-accepted
}

// bridged runs a story between a user and a sandbox. Then it cuts the bridge, after which every goroutine must end.
func bridged(t *testing.T, story func(t *testing.T, user, sandbox peer)) {
	synctest.Test(t, func(t *testing.T) {
		user, front := connected(t)
		back, sandbox := connected(t)
		ctx, cut := context.WithCancel(t.Context())
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			New(Config{Log: slog.New(slog.DiscardHandler)}).bridge(ctx, front, back, nil)
		}()
		story(t, user, sandbox)
		synctest.Wait()
		cut()
		front.Close()
		back.Close()
		<-ended
		user.discard()
		sandbox.discard()
	})
}

func TestPeersThatFloodRequestsCanStillBeCut(t *testing.T) {
	bridged(t, func(_ *testing.T, user, sandbox peer) {
		for _, p := range []peer{user, sandbox} {
			go func() { _, _, _ = p.SendRequest("never-answered", true, nil) }()
			synctest.Wait()
			for range 100 {
				_, _, _ = p.SendRequest("more", false, nil)
			}
		}
	})
}

func TestChannelsAreBounded(t *testing.T) {
	bridged(t, func(t *testing.T, user, sandbox peer) {
		go func() {
			for opening := range sandbox.channels {
				_, _, _ = opening.Accept()
			}
		}()
		var last ssh.Channel
		for range maxChannels {
			channel, _, err := user.OpenChannel("session", nil)
			last = must(channel, err)
		}
		_, _, err := user.OpenChannel("session", nil)
		if refusal, ok := errors.AsType[*ssh.OpenChannelError](err); !ok || refusal.Reason != ssh.ResourceShortage {
			t.Errorf("one channel too many: %v", err)
		}
		last.Close()
		synctest.Wait()
		if _, _, err := user.OpenChannel("session", nil); err != nil {
			t.Errorf("after one was closed: %v", err)
		}
	})
}
