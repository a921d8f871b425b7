package http

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"syscall"
	"time"
)

// answerable returns the grants whose trust the upstream has to satisfy: each
// one whose value may be in the request.
func (s *session) answerable(p plan) []int {
	switch {
	case !s.Set.Separate:
		return p.Allowed
	case len(p.swap.grants) > 0:
		return slices.Compact(slices.Sorted(slices.Values(p.swap.grants)))
	case len(p.Keyed) > 0:
		return p.Keyed[:1]
	}
	return p.Allowed[:1]
}

// clientCert returns the grant whose certificate goes with the request, or -1.
func (s *session) clientCert(p plan) int {
	for _, i := range s.answerable(p) {
		if s.Grants[i].ClientCert != nil && slices.Contains(p.Keyed, i) {
			return i
		}
	}
	return -1
}

// upstream returns a verified connection with room reserved for one request.
func (s *session) upstream(ctx context.Context, p plan) (*http.ClientConn, error) {
	key := fmt.Sprint(s.answerable(p), p.Keyed, p.upgrade)
	if conn := s.upstreams[key]; conn != nil {
		if conn.Reserve() == nil {
			return conn, nil
		}
		conn.Close()
		delete(s.upstreams, key)
	}
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := s.Dial(ctx, s.dest, s.tls)
			if err != nil {
				return nil, err
			}
			return readAhead(conn), nil
		},
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		TLSHandshakeTimeout:    30 * time.Second,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
	transport.Protocols.SetHTTP1(true)
	scheme := "http"
	if s.tls {
		scheme, transport.TLSClientConfig = "https", s.tlsConfig(p)
		transport.Protocols.SetHTTP2(!p.upgrade)
	}
	conn, err := transport.NewClientConn(ctx, scheme, s.dest.String())
	if err != nil {
		return nil, err
	}
	s.upstreams[key] = conn
	return conn, conn.Reserve()
}

func (s *session) tlsConfig(p plan) *tls.Config {
	var pools []*x509.CertPool
	for _, i := range s.answerable(p) {
		if slices.Contains(p.Keyed, i) {
			pools = append(pools, s.Grants[i].Roots())
		} else {
			pools = append(pools, s.Grants[i].PublicRoots())
		}
	}
	config := &tls.Config{ServerName: s.dest.Host, RootCAs: pools[0], MinVersion: tls.VersionTLS12}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		options := x509.VerifyOptions{DNSName: s.dest.Host, Intermediates: x509.NewCertPool()}
		for _, cert := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(cert)
		}
		for _, options.Roots = range pools[1:] {
			if _, err := state.PeerCertificates[0].Verify(options); err != nil {
				return &tls.CertificateVerificationError{Err: err}
			}
		}
		return nil
	}
	if i := s.clientCert(p); i >= 0 {
		config.Certificates = []tls.Certificate{*s.Grants[i].ClientCert}
	}
	return config
}

func (s *session) closeUpstreams() {
	for _, conn := range s.upstreams {
		conn.Close()
	}
}

// explain says why a connection failed, without the addresses in the error.
func explain(err error) string {
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "the upstream's certificate is not trusted (see ca_file): " + cause.Err.Error()
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "the host's name does not resolve"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return "cannot connect to the upstream or the proxy: " + errno.Error()
	}
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		err = cause.Err
	}
	return "cannot connect to the upstream: " + err.Error()
}
