// Package webhook posts a node's events to one URL, as Standard Webhooks: in order, and at least once.
//
// Nothing is queued. The sender is a reader of the change feed that does not go on until the receiver
// has taken an event, and it keeps its cursor in a file. After a crash it repeats the last few.
package webhook

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

const (
	// CursorFile is in the data directory.
	CursorFile    = "webhook.json"
	cursorVersion = 1
	// saveEvery spaces the writes of the cursor.
	saveEvery = time.Second

	postTimeout = 15 * time.Second
	// The pause before an event is posted again doubles between these bounds.
	minPause = time.Second
	maxPause = 30 * time.Second
	// maxAnswer is how much of an answer is read, so that its connection can be used again.
	maxAnswer = 64 << 10

	minSecret = 24
)

// ParseSecret reads a secret as Standard Webhooks spell it.
func ParseSecret(text string) ([]byte, error) {
	secret, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(strings.TrimSpace(text), "whsec_"))
	if err != nil || len(secret) < minSecret {
		return nil, fmt.Errorf("it must hold at least %d bytes in base64, as `openssl rand -base64 32` prints", minSecret)
	}
	return secret, nil
}

// Config is what a [Sender] needs.
type Config struct {
	URL    string
	Secret []byte
	Types  []string // none is all

	Dir     datadir.Dir
	Store   *catalog.Store
	Dial    func(ctx context.Context, network, addr string) (net.Conn, error)
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Sender posts the events.
type Sender struct {
	Config
	feed      *api.Feed
	transport *http.Transport // which follows no redirect
	posts     *prometheus.CounterVec

	saved   string
	savedAt time.Time
}

type cursorFile struct {
	Cursor string `json:"cursor"`
}

// New returns a Sender. The first time, it starts at the events that follow this call.
func New(c Config) (*Sender, error) {
	s := &Sender{
		Config: c, feed: api.NewFeed(c.Store), transport: &http.Transport{DialContext: c.Dial, IdleConnTimeout: time.Minute},
		posts: promauto.With(c.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_node_webhook_posts_total", Help: "Posts to webhook.url, by outcome: delivered or failed. A gap counts the times that events were lost.",
		}, []string{"outcome"}),
	}
	var file cursorFile
	err := datadir.ReadJSON(c.Dir.Path(CursorFile), cursorVersion, &file)
	s.saved = file.Cursor
	if errors.Is(err, fs.ErrNotExist) {
		if err = nil; c.Store.Ready() {
			s.save(s.feed.Cursor())
		}
	}
	return s, err
}

// Run posts until ctx ends.
func (s *Sender) Run(ctx context.Context) {
	defer s.transport.CloseIdleConnections()
	cursor := s.saved
	defer func() { s.save(cursor) }()
	for ctx.Err() == nil {
		if head := s.Store.Cursor(); !s.Store.Ready() {
			s.Store.Wait(ctx, head)
			continue
		}
		if cursor == "" {
			cursor = s.feed.Cursor()
			s.save(cursor)
		}
		var err error
		cursor, err = s.feed.NextEvents(ctx, cursor, s.Types, func(id string, line []byte) error { return s.deliver(ctx, id, line) })
		switch {
		case ctx.Err() != nil:
		case client.HasCode(err, client.CodeCursorGone):
			cursor = s.skipGap(ctx, cursor)
		case err != nil:
			s.Log.Warn("cannot read the events for webhook.url", "err", err)
			wait.Sleep(ctx, maxPause)
		}
		if time.Since(s.savedAt) >= saveEvery {
			s.save(cursor)
		}
	}
}

// skipGap tells the receiver that it has missed events, and returns the cursor to go on from.
func (s *Sender) skipGap(ctx context.Context, gone string) string {
	s.posts.WithLabelValues("gap").Inc()
	s.Log.Error("webhook.url has missed events that the feed no longer holds")
	head := s.feed.Cursor()
	if s.deliver(ctx, "gap-"+head, fmt.Appendf(nil, `{"cursor":%q,"type":%q}`, head, client.CodeCursorGone)) != nil {
		return gone
	}
	return head
}

func (s *Sender) save(cursor string) {
	if cursor == s.saved {
		return
	}
	s.savedAt = time.Now()
	if err := datadir.WriteJSON(s.Dir.Path(CursorFile), cursorVersion, cursorFile{cursor}); err != nil {
		s.Log.Warn("cannot save the webhook's cursor, so a restart will repeat events", "err", err)
		return
	}
	s.saved = cursor
}

// deliver fails only when ctx ends.
func (s *Sender) deliver(ctx context.Context, id string, body []byte) error {
	for pause := minPause; ; pause = min(2*pause, maxPause) {
		err := s.post(ctx, id, body)
		if err == nil {
			s.posts.WithLabelValues("delivered").Inc()
			return nil
		}
		if ctx.Err() == nil {
			s.posts.WithLabelValues("failed").Inc()
			s.Log.Warn("webhook.url did not take an event; trying again", "in", pause, "err", err)
		}
		if !wait.Sleep(ctx, wait.Jitter(pause)) {
			return ctx.Err()
		}
	}
}

func (s *Sender) post(ctx context.Context, id string, body []byte) error {
	ctx, cancel := context.WithTimeout(ctx, postTimeout)
	defer cancel()
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL, bytes.NewReader(body))
	if err != nil {
		return errors.Unwrap(err) // without the URL, which may hold a secret
	}
	timestamp := strconv.FormatInt(s.Now().Unix(), 10)
	mac := hmac.New(sha256.New, s.Secret)
	fmt.Fprintf(mac, "%s.%s.%s", id, timestamp, body)
	r.Header.Set("Content-Type", "application/json")
	r.Header.Set("Webhook-Id", id)
	r.Header.Set("Webhook-Timestamp", timestamp)
	r.Header.Set("Webhook-Signature", "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	if user := r.URL.User; user != nil {
		password, _ := user.Password()
		r.SetBasicAuth(user.Username(), password)
	}
	answer, err := s.transport.RoundTrip(r)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	_, _ = io.CopyN(io.Discard, answer.Body, maxAnswer) // only the status counts
	if answer.StatusCode/100 != 2 {
		return fmt.Errorf("it answered %d", answer.StatusCode)
	}
	return nil
}
