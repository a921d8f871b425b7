package http

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/secret"
)

const (
	token   = "tok_9fQ2xL7vB4nM1cZ8kR5tY3wE6uH0aS2dG7jP"
	standIn = "abadge_standin_TEST"
	anyPath = "http = ['https://api.test/**']\n"
)

// A rig is a client, a Broker for api.test:443 and an upstream, all on loopback.
type rig struct {
	testing.TB
	Config
	upstream   *httptest.Server
	upstreamCA *egress.CA
	address    string
	client     *http.Client
	clientTLS  *tls.Config

	mu     sync.Mutex
	events []broker.Event
	seen   []*http.Request
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newRig(t testing.TB, keys string, handler http.HandlerFunc, adjust ...func(*rig)) *rig {
	r := &rig{TB: t, upstreamCA: must(egress.NewCA())}
	r.upstream = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.mu.Lock()
		r.seen = append(r.seen, req.Clone(context.Background()))
		r.mu.Unlock()
		handler(w, req)
	}))
	r.upstream.Config.ErrorLog = silent()
	r.upstream.TLS = &tls.Config{Certificates: []tls.Certificate{*must(r.upstreamCA.Certificate("api.test"))}}
	ca := must(egress.NewCA())
	masker := mask.New(secret.New([]byte(token)), secret.New([]byte(strings.ToLower(token))))
	r.Config = Config{
		Masker:      func() *mask.Masker { return masker },
		Certificate: ca.Certificate,
		Dial: func(context.Context, rule.Dest, bool) (net.Conn, error) {
			return net.Dial("tcp", r.upstream.Listener.Addr().String())
		},
		Audit: func(e broker.Event) error {
			r.mu.Lock()
			defer r.mu.Unlock()
			e.Raw = "" // as the keeper never records it
			r.events = append(r.events, e)
			return nil
		},
	}
	r.grant(keys, Credential{"token", standIn, secret.New([]byte(token))})
	for _, f := range adjust {
		f(r)
	}
	r.upstream.StartTLS()
	t.Cleanup(r.upstream.Close)

	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	r.address = listener.Addr().String()
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { New(r.Config).Serve(t.Context(), conn, rule.Dest{Host: "api.test", Port: 443}) })
		}
	})
	t.Cleanup(func() { listener.Close(); serving.Wait() })
	r.clientTLS = &tls.Config{RootCAs: egress.Roots(false, []byte(ca.PEM()))(), ServerName: "api.test"}
	r.client = &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			TLSClientConfig: r.clientTLS, DisableCompression: true,
			DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", r.address) },
		},
	}
	return r
}

func (r *rig) grant(keys string, credentials ...Credential) {
	g := rule.Grant{Name: "g", Keys: &rule.Keys{}}
	if err := toml.Unmarshal([]byte(keys), g.Keys); err != nil {
		r.Fatal(err)
	}
	roots := egress.Roots(false, []byte(r.upstreamCA.PEM()))
	r.Set.Grants = append(r.Set.Grants, g)
	r.Grants = append(r.Grants, Grant{Credentials: credentials, Roots: roots, PublicRoots: roots})
}

func withHTTP2(r *rig) { r.upstream.EnableHTTP2 = true }

// raw sends a request line and header lines as they are, and returns every byte
// of the answer.
func (r *rig) raw(line string, headers ...string) string {
	conn := must(tls.Dial("tcp", r.address, r.clientTLS))
	defer conn.Close()
	if !slices.ContainsFunc(headers, func(h string) bool { return strings.HasPrefix(h, "Host:") }) {
		headers = append(headers, "Host: api.test")
	}
	_, _ = io.WriteString(conn, line+" HTTP/1.1\r\nConnection: close\r\n"+strings.Join(headers, "\r\n")+"\r\n\r\n")
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

// send makes a request with the stand-in.
func (r *rig) send(method, path string, body io.Reader) *http.Response {
	req := must(http.NewRequest(method, "https://api.test"+path, body))
	req.Header.Set("Authorization", "Bearer "+standIn)
	return must(r.client.Do(req))
}

func (r *rig) requests() []*http.Request {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.seen)
}

func (r *rig) last() *http.Request {
	r.Helper()
	all := r.requests()
	if len(all) == 0 {
		r.Fatal("nothing reached the upstream")
	}
	return all[len(all)-1]
}

func text(resp *http.Response) string {
	defer resp.Body.Close()
	var b bytes.Buffer
	_, _ = b.ReadFrom(resp.Body)
	return b.String()
}

func status(answer string) string { return strings.Fields(answer + " ? ?")[1] }

func nothing(http.ResponseWriter, *http.Request) {}
