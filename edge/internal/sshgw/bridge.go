package sshgw

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/semaphore"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

// A peer is one of the two connections that the gateway joins.
type peer struct {
	ssh.Conn
	channels <-chan ssh.NewChannel
	requests <-chan *ssh.Request
	backlog  *backlog // of what it has sent
}

// discard closes the connection and empties its queues, on which its reader may be blocked.
func (p peer) discard() {
	p.Close()
	var queues sync.WaitGroup
	queues.Go(func() { ssh.DiscardRequests(p.requests) })
	for range p.channels {
	}
	queues.Wait()
}

// bridge passes channels and requests both ways until either connection ends. Whoever ends ctx closes both.
func (g *Gateway) bridge(ctx context.Context, client, sandbox peer, hold *budget.Holder) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	slots := semaphore.NewWeighted(maxChannels)
	for _, way := range [][2]peer{{client, sandbox}, {sandbox, client}} {
		from, to := way[0], way[1]
		tasks.Go(func() { passRequests(ctx, from, to) })
		tasks.Go(func() {
			defer to.Close()
			defer flush(slots)
			for opening := range from.channels {
				if !slots.TryAcquire(1) {
					g.refuse("too_many_channels", nil)
					_ = opening.Reject(ssh.ResourceShortage, "sandmesh: too many channels") // fails only if the peer has left
					continue
				}
				tasks.Go(func() {
					defer slots.Release(1)
					hold.Grow(channelCost)
					defer hold.Shrink(channelCost)
					passChannel(ctx, opening, from, to)
				})
			}
		})
	}
}

// flush gives the channels time to deliver what a peer sent just before it left.
func flush(slots *semaphore.Weighted) {
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	if slots.Acquire(ctx, maxChannels) == nil {
		slots.Release(maxChannels)
	}
}

// hopByHop reports whether a global request is about one connection, not the session.
func hopByHop(request string) bool {
	switch request {
	case "hostkeys-00@openssh.com", "hostkeys-prove-00@openssh.com": // a sandbox must not add to the edge's known keys
		return true
	case "no-more-sessions@openssh.com": // could overtake the session that it follows
		return true
	case "keepalive@openssh.com": // would keep an idle sandbox awake
		return true
	}
	return false
}

func passRequests(ctx context.Context, from, to peer) {
	for r := range from.requests {
		from.backlog.begin(len(r.Payload), false)
		pass(ctx, r, func() (bool, []byte, error) { return to.SendRequest(r.Type, r.WantReply, r.Payload) })
		from.backlog.end()
	}
}

// pass sends a request on, and its answer back. It stops waiting when ctx ends: if
// both peers flood requests and neither answers, each connection's reader blocks on
// its full queue and never notices being closed, until that queue is emptied.
func pass(ctx context.Context, r *ssh.Request, send func() (ok bool, answer []byte, err error)) {
	if hopByHop(r.Type) || ctx.Err() != nil {
		_ = r.Reply(false, nil) // fails only if the peer has left
		return
	}
	answered := make(chan struct{})
	go func() { // ends with the connection at the latest
		defer close(answered)
		ok, answer, _ := send() // a failure is a refusal
		_ = r.Reply(ok, answer)
	}()
	select {
	case <-answered:
	case <-ctx.Done():
	}
}

// An end is one side of a channel that is being passed on.
type end struct {
	ssh.Channel
	requests <-chan *ssh.Request
	// asking holds a token while a request of this side awaits its answer.
	asking  chan struct{}
	backlog *backlog
}

func passChannel(ctx context.Context, opening ssh.NewChannel, from, to peer) {
	from.backlog.begin(0, false) // it may send on the channel before that is open
	far, farRequests, err := to.OpenChannel(opening.ChannelType(), opening.ExtraData())
	from.backlog.end()
	if err != nil {
		refusal := &ssh.OpenChannelError{Reason: ssh.ConnectionFailed, Message: "sandmesh: the other end has gone"}
		errors.As(err, &refusal)
		_ = opening.Reject(refusal.Reason, refusal.Message) // fails only if the peer has left
		return
	}
	near, nearRequests, err := opening.Accept()
	if err != nil {
		far.Close()
		ssh.DiscardRequests(farRequests)
		return
	}
	a, b := end{near, nearRequests, make(chan struct{}, 1), from.backlog}, end{far, farRequests, make(chan struct{}, 1), to.backlog}
	var back sync.WaitGroup
	back.Go(func() { b.passTo(ctx, a) })
	a.passTo(ctx, b)
	back.Wait()
}

// passTo passes on all that one side sends, and then its close. The library
// delivers data and requests apart, so this restores the two orders that matter:
// the end of input follows the requests before it, such as "exec", and the close
// follows all data and the answer to a pending request.
func (from end) passTo(ctx context.Context, to end) {
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		var stderr sync.WaitGroup
		stderr.Go(func() { from.backlog.copy(to.Stderr(), from.Stderr()) })
		from.backlog.copy(to, from)
		stderr.Wait()
	}()
	for requests := from.requests; requests != nil || copied != nil; {
		select {
		case r, ok := <-requests:
			if !ok {
				requests = nil
				continue
			}
			from.ask(ctx, to, r)
		case <-copied:
			copied = nil
			for range len(requests) {
				from.ask(ctx, to, <-requests)
			}
			_ = to.CloseWrite() // fails only when that side has closed
		}
	}
	to.asking <- struct{}{}
	to.Close()
	<-to.asking
}

func (from end) ask(ctx context.Context, to end, r *ssh.Request) {
	from.asking <- struct{}{}
	defer func() { <-from.asking }()
	from.backlog.begin(len(r.Payload), false)
	defer from.backlog.end()
	pass(ctx, r, func() (bool, []byte, error) {
		ok, err := to.SendRequest(r.Type, r.WantReply, r.Payload)
		return ok, nil, err
	})
}
