// Package http judges a sandbox's HTTP requests one by one, and swaps stand-ins
// for values on those that a brokered grant allows.
//
// Unlike the other brokers it serves all the grants of a run at once, at every
// level, since several of them may have a say in one request.
package http

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/secret"
)

const maxHeaderBytes = broker.MaxHeaderBytes

// A Credential is a value and the text that the sandbox holds in its place.
type Credential struct {
	Item    string // for the audit log
	StandIn string
	Value   secret.Value
}

// NewStandIn returns a random stand-in. It needs no escaping in a URL, a shell
// or a config file.
func NewStandIn() string { return "abadge_standin_" + rand.Text() }

// A Grant is what the keeper holds for one grant of the set.
type Grant struct {
	Credentials []Credential     // none unless the grant is brokered
	ClientCert  *tls.Certificate // presented where the grant's http rules allow
	// The CAs that may vouch for the hosts of its http rules, and for the rest.
	Roots, PublicRoots func() *x509.CertPool
}

// Config is what a Broker needs for one run.
type Config struct {
	Set    rule.Set
	Grants []Grant // in the order of Set.Grants
	// Masker knows every value of the run.
	Masker      func() *mask.Masker
	Dial        func(ctx context.Context, dest rule.Dest, https bool) (net.Conn, error)
	Certificate func(host string) (*tls.Certificate, error)
	// Audit records an event durably. If it fails, the request is not sent.
	Audit func(broker.Event) error
}

// A Broker serves the HTTP connections of one run.
type Broker struct{ config Config }

// New returns a Broker.
func New(config Config) *Broker { return &Broker{config} }

// A session is one connection from the sandbox. It has upstream connections of
// its own, which end with it.
type session struct {
	*Config
	dest      rule.Dest
	tls       bool
	upstreams map[string]*http.ClientConn // by what they trust and present
}

// Serve handles a connection that the sandbox made to dest, until the
// connection ends or ctx is done.
func (b *Broker) Serve(ctx context.Context, conn net.Conn, dest rule.Dest) {
	s := &session{&b.config, dest, b.config.Set.Reach(dest) == rule.Secure, map[string]*http.ClientConn{}}
	defer s.closeUpstreams()
	raw := &gathered{Conn: conn}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { raw.Close() })()
	conn = raw
	if s.tls {
		conn = tls.Server(conn, &tls.Config{GetCertificate: s.certificate, NextProtos: []string{"http/1.1"}, SessionTicketsDisabled: true})
	}
	broker.ServeHTTP(ctx, conn, func(w http.ResponseWriter, r *http.Request) { s.serve(w, r, raw) })
}

// silent returns a logger for net/http, whose messages quote what peers sent.
func silent() *log.Logger { return log.New(io.Discard, "", 0) }

func (s *session) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if name, _ := rule.Name(hello.ServerName); hello.ServerName != "" && name != s.dest.Host && hello.ServerName != s.dest.Host {
		const why = rule.Refusal("the TLS server name is not the host that was dialled")
		_ = s.Audit(broker.Event{Protocol: "http", Dest: s.dest.String(), Action: "TLS handshake", Refused: string(why)})
		return nil, why
	}
	return s.Certificate(s.dest.Host)
}
