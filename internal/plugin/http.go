package plugin

import (
	"net/http"
	"sync/atomic"
)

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
