package service

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// A scriptedListener gives one result for each Accept: a connection for nil, or the error.
type scriptedListener struct {
	net.Listener
	results []error
}

func (l *scriptedListener) Accept() (net.Conn, error) {
	err := l.results[0]
	l.results = l.results[1:]
	if err != nil {
		return nil, err
	}
	return new(net.TCPConn), nil
}

func TestAcceptOutlastsAShortageOfDescriptors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := &scriptedListener{results: []error{nil, syscall.EMFILE, syscall.ENFILE, nil, net.ErrClosed}}
		admitted, shortages, began := 0, 0, time.Now()
		err := NewIntake().Accept(listener, func(net.Conn) { admitted++ }, func() { shortages++ })
		if !errors.Is(err, net.ErrClosed) || admitted != 2 || shortages != 2 || time.Since(began) < 2*acceptBackoff {
			t.Errorf("got %v after %d connections, %d shortages and %v", err, admitted, shortages, time.Since(began))
		}
	})
}

func TestAStoppedIntakeDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in := NewIntake()
		in.Stop()
		if err := in.Accept(&scriptedListener{results: []error{net.ErrClosed}}, nil, nil); err != nil {
			t.Errorf("a listener that was closed on purpose gave %v", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := in.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with work left, Wait gave %v", err)
		}
		in.MarkDrained()
		if err := in.Wait(t.Context()); err != nil {
			t.Errorf("with no work left, Wait gave %v", err)
		}
	})
}

func TestTheWeightiestReasonIsGiven(t *testing.T) {
	errFault, errRead := errors.New("no tables"), errors.New("no file")
	for _, c := range []struct {
		stopped, synced bool
		fault, read     error
		want            string
	}{
		{stopped: true, fault: errFault, read: errRead, want: "draining"},
		{fault: errFault, read: errRead, want: "no tables"},
		{read: errRead, want: "cannot read the catalog: no file"},
		{want: "waiting for the catalog's first sync"},
		{synced: true},
	} {
		in := NewIntake()
		if c.stopped {
			in.Stop()
		}
		if got := in.WhyNotReady(func() (bool, error) { return c.synced, c.read }, c.fault); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
