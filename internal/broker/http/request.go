package http

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress/rule"
)

// A plan is an allowed request as it will be sent.
type plan struct {
	rule.Verdict
	path    rule.Path
	swap    swap
	masked  bool // the response may hold a value
	upgrade bool
}

func (s *session) serve(w http.ResponseWriter, r *http.Request, conn *gathered) {
	p, err := s.judge(r)
	event := broker.Event{Protocol: "http", Dest: s.dest.String(), Action: r.Method + " " + cmp.Or(p.path.String(), r.URL.EscapedPath()), Raw: r.RequestURI}
	refuse := func(why error) {
		event.Refused, event.Item = why.Error(), ""
		_ = s.Audit(event)
		reply(w, r, http.StatusForbidden, "refused this request: "+event.Refused)
	}
	if err != nil {
		refuse(err)
		return
	}
	if event.Item = p.swap.item; s.Audit(event) != nil {
		reply(w, r, http.StatusServiceUnavailable, "did not send this request: it could not be audited")
		return
	}
	upstream, err := s.upstream(r.Context(), p)
	if refusal, ok := errors.AsType[rule.Refusal](err); ok {
		refuse(refusal)
		return
	}
	if err != nil {
		reply(w, r, http.StatusBadGateway, "did not send this request: "+explain(err))
		return
	}
	s.forward(w, r, p, upstream, conn)
}

// judge decides on r. The plan has the path even if r is refused, if it is valid.
func (s *session) judge(r *http.Request) (p plan, err error) {
	if p.path, err = rule.ParsePath(cmp.Or(r.URL.RawPath, r.URL.EscapedPath())); err != nil {
		return p, err
	}
	named := url.URL{Host: r.Host}
	if dest, _ := rule.ParseDest(named.Hostname() + ":" + cmp.Or(named.Port(), rule.DefaultPort(s.tls))); dest != s.dest {
		return p, errors.New("the Host header is not the host that was dialled")
	}
	p.Verdict = s.Set.Decide(rule.Request{Method: r.Method, TLS: s.tls, Dest: s.dest, Path: p.path})
	if p.Refused != "" {
		return p, errors.New(p.Refused)
	}
	if overrides(r) {
		return p, errors.New("it asks the server to use another method or path")
	}
	if p.swap, err = s.findSwaps(r, p.Keyed); err != nil {
		return p, err
	}
	// Masking covers anonymous requests too: a server may show one client what
	// an earlier one sent.
	p.masked = slices.ContainsFunc(p.Keyed, func(i int) bool { return len(s.Grants[i].Credentials) > 0 })
	// After an upgrade nothing is judged or masked. Other protocols, such as
	// h2c, could carry further requests, so they are declined.
	p.upgrade = strings.EqualFold(r.Header.Get("Upgrade"), "websocket")
	if r.Header.Get("Upgrade") != "" && !strings.EqualFold(r.Header.Get("Upgrade"), "h2c") &&
		(!p.upgrade || len(p.swap.grants) > 0 || s.clientCert(p) >= 0) {
		return p, errors.New("only a WebSocket that carries no credential may upgrade the connection")
	}
	return p, nil
}

// overrides reports whether r uses one of the conventions by which frameworks
// replace the method or path that the rules have judged.
func overrides(r *http.Request) bool {
	for name := range r.Header {
		switch fold(name) {
		case "x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url":
			return true
		}
	}
	return r.URL.Query().Has("_method")
}

// fold returns a header name as CGI-style servers compare it.
func fold(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }

func (s *session) forward(w http.ResponseWriter, r *http.Request, p plan, upstream *http.ClientConn, conn *gathered) {
	// The upstream may answer while the body is still on its way.
	_ = http.NewResponseController(w).EnableFullDuplex()
	body := &duplexBody{ReadCloser: r.Body}
	body.read.Store(r.ContentLength == 0)
	r = r.WithContext(r.Context())
	r.Body = body
	out := &response{ResponseWriter: w, conn: conn}
	if p.masked {
		out.mask(s.Masker())
	}
	proxy := httputil.ReverseProxy{
		Rewrite: func(pr *httputil.ProxyRequest) { s.rewrite(pr.Out, p) },
		// Unlike a Transport, a ClientConn never sends a request again.
		Transport: upstream,
		ModifyResponse: func(resp *http.Response) error {
			body.closeUnlessRead(resp.Header)
			return out.prepare(resp)
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			// Never the error's own text, which may quote the upstream.
			text := "got no usable answer from the upstream: the outcome is unknown, so check the effect before trying again"
			if errors.Is(err, errEncoding) {
				text = "sent this request but withheld the answer: " + errEncoding.Error()
			}
			reply(w, r, http.StatusBadGateway, text)
		},
		BufferPool: buffers{},
		ErrorLog:   silent(),
	}
	// If the body breaks off this panics, by design, and the held bytes stay.
	proxy.ServeHTTP(out, r)
	out.finish()
}

func (s *session) rewrite(out *http.Request, p plan) {
	scheme := "http"
	if s.tls {
		scheme = "https"
	}
	path, _ := url.PathUnescape(p.path.String())
	out.Host = strings.TrimSuffix(s.dest.String(), ":"+rule.DefaultPort(s.tls))
	out.URL = &url.URL{Scheme: scheme, Host: out.Host, Path: path, RawPath: p.path.String(), RawQuery: p.swap.query}
	out.Trailer = nil // trailers are headers that nobody has judged
	for name, values := range p.swap.headers {
		out.Header[name] = values
	}
	if !p.upgrade {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	if p.masked {
		out.Header.Set("Accept-Encoding", "identity")
		// An echo fetched in ranges would never be whole enough to mask.
		out.Header.Del("Range")
		out.Header.Del("Request-Range")
		out.Header.Del("If-Range")
	}
}

// reply answers in the keeper's own name, in the form that the client will show:
// git prints only plain text, while gh, npm and kubectl each look in JSON.
func reply(w http.ResponseWriter, r *http.Request, status int, text string) {
	text = "abadge-sandbox " + text
	// The request's body may be unread, or half sent.
	w.Header().Set("Connection", "close")
	if !strings.Contains(r.Header.Get("Accept")+r.Header.Get("Content-Type"), "json") {
		http.Error(w, text, status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]string{
		"message": text, "error": text, "kind": "Status", "apiVersion": "v1", "status": "Failure",
	})
}

// A duplexBody is a request's body that may be unfinished when the answer starts.
// net/http drops such a connection at the next request, which would then fail.
type duplexBody struct {
	io.ReadCloser
	read atomic.Bool
}

func (b *duplexBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		b.read.Store(true)
	}
	return n, err
}

// closeUnlessRead tells the client in time not to send another request here.
func (b *duplexBody) closeUnlessRead(answer http.Header) {
	if !b.read.Load() {
		answer.Set("Connection", "close")
	}
}
