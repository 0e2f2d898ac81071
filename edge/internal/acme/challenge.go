package acme

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/mholt/acmez/v3"
	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const httpChallengePath = "/.well-known/acme-challenge/"

// A challenge is a record, so that whichever edge the CA reaches can answer. Its
// key is "<type>/<name>/<token>" and its value the answer.
func challengeKey(kind, name, token string) string { return kind + "/" + name + "/" + token }

// solver publishes challenges of every type.
type solver struct{ records sealed.Writer }

func (s solver) Present(ctx context.Context, c acme.Challenge) error {
	answer := c.KeyAuthorization
	if c.Type == acme.ChallengeTypeDNS01 {
		answer = c.DNS01KeyAuthorization()
	}
	record, err := sealed.Plain(catalog.ChallengeRecord, challengeKey(c.Type, c.Identifier.Value, c.Token), answer)
	if err != nil {
		return err
	}
	return s.records.PutRecord(ctx, record)
}

// Wait covers an edge that the node did not wait for, and resolvers' memory of the empty answer.
func (solver) Wait(ctx context.Context, _ acme.Challenge) error {
	wait.Sleep(ctx, settleTime)
	return context.Cause(ctx)
}

func (s solver) CleanUp(ctx context.Context, c acme.Challenge) error {
	return s.records.DeleteRecord(ctx, catalog.ChallengeRecord, challengeKey(c.Type, c.Identifier.Value, c.Token))
}

// TXT returns the pending DNS-01 answers, by domain.
func TXT(records sealed.Reader) (map[string][]string, error) {
	pending, err := records.Records(catalog.ChallengeRecord, acme.ChallengeTypeDNS01+"/")
	if err != nil {
		return nil, fmt.Errorf("read the DNS challenges: %w", err)
	}
	answers := map[string][]string{}
	for _, record := range pending {
		if answer, err := sealed.Public[string](record); err == nil { // an unreadable one fails its own order only
			domain := strings.Split(record.Key, "/")[1]
			answers[domain] = append(answers[domain], answer)
		}
	}
	return answers, nil
}

// HTTP01 returns the answer, if a request to a host is for a pending HTTP-01
// challenge. Other requests under that path are left for the app.
func HTTP01(records sealed.Reader, host, method, path string) (answer string, ok bool) {
	token, ok := strings.CutPrefix(path, httpChallengePath)
	if !ok || method != http.MethodGet {
		return "", false
	}
	record, err := records.Record(catalog.ChallengeRecord, challengeKey(acme.ChallengeTypeHTTP01, host, token))
	if err != nil {
		return "", false
	}
	answer, err = sealed.Public[string](record)
	return answer, err == nil
}

// IsTLSALPN01 reports whether a handshake is a CA's, for a TLS-ALPN-01 challenge.
func IsTLSALPN01(hello *tls.ClientHelloInfo) bool {
	return slices.Equal(hello.SupportedProtos, []string{acmez.ACMETLS1Protocol})
}

// TLSALPN01 returns the certificate that answers a host's pending challenge.
func TLSALPN01(records sealed.Reader, serverName string) (*tls.Certificate, error) {
	host := strings.ToLower(serverName)
	pending, err := records.Records(catalog.ChallengeRecord, challengeKey(acme.ChallengeTypeTLSALPN01, host, ""))
	if err != nil {
		return nil, fmt.Errorf("read the challenges of %s: %w", host, err)
	}
	if len(pending) == 0 {
		return nil, fmt.Errorf("no TLS-ALPN-01 challenge is pending for %q", host)
	}
	latest := slices.MaxFunc(pending, func(a, b catalog.Record) int { return a.Stamp.Compare(b.Stamp) })
	answer, err := sealed.Public[string](latest)
	if err != nil {
		return nil, err
	}
	return acmez.TLSALPN01ChallengeCert(acme.Challenge{Identifier: acme.Identifier{Type: "dns", Value: host}, KeyAuthorization: answer})
}
