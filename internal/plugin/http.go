package plugin

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

func newTransport(host Host) *http.Transport {
	return &http.Transport{
		DialContext:            func(ctx context.Context, _, dest string) (net.Conn, error) { return host.Dial(ctx, dest) },
		TLSClientConfig:        host.TLS.Clone(),
		ForceAttemptHTTP2:      true,
		TLSHandshakeTimeout:    setupTimeout,
		IdleConnTimeout:        time.Minute,
		MaxResponseHeaderBytes: 64 << 10,
		// A connection that died in silence would otherwise take every later call.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
	}
}

// noRedirect keeps a credential from following one, and a call from being repeated.
func noRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// An exchange travels in a request's context through the MCP library, to bring
// the token down to the wire and the status back up.
type exchange struct {
	token *token
	// first is the status of the first request only. The library may make more,
	// to resume a stream; a 401 or 404 on those does not mean that the call was
	// not taken. It is 0 before that request, and -1 if there was no answer.
	first atomic.Int32
	last  atomic.Int32
}

type exchangeKey struct{}

// authorized adds the credential to requests. It sends none without one.
type authorized struct{ next http.RoundTripper }

func (a authorized) RoundTrip(req *http.Request) (*http.Response, error) {
	x, ok := req.Context().Value(exchangeKey{}).(*exchange)
	if !ok {
		// The library's farewell to a session, whose credential may be withdrawn by now.
		return nil, errClosed
	}
	req = req.Clone(req.Context())
	req.Header.Set(x.token.header, string(x.token.value.Reveal()))
	// Without a way to rewind the body, net/http cannot send it again.
	req.GetBody = nil

	first := x.first.CompareAndSwap(0, -1)
	resp, err := a.next.RoundTrip(req)
	status := int32(-1)
	if err == nil {
		status = int32(resp.StatusCode)
	}
	x.last.Store(status)
	if first {
		x.first.Store(status)
	}
	return resp, err
}
