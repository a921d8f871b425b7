package integration

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"

	"abadge-sandbox/internal/egress"
)

// A webService is a TLS server on loopback, with a CA of its own, that answers
// to any name. It stands for a service that wants canary.
type webService struct {
	*httptest.Server
	ca     *egress.CA
	caFile string
	port   int
	url    string // https://api.test:PORT

	mu   sync.Mutex
	seen []string // "METHOD HOST PATH", and " +value" if canary came with it
}

// webService starts a server whose handler sees every request, with the value or not.
func (h *host) webService(handler http.HandlerFunc, adjust ...func(*httptest.Server)) *webService {
	h.t.Helper()
	ca, err := egress.NewCA()
	must(h.t, err)
	s := &webService{ca: ca}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		line := r.Method + " " + hostOnly(r.Host) + r.URL.EscapedPath()
		if carriesCanary(r) {
			line += " +value"
		}
		s.mu.Lock()
		s.seen = append(s.seen[max(0, len(s.seen)-1000):], line)
		s.mu.Unlock()
		handler(w, r)
	}))
	byAddress, err := ca.Certificate("127.0.0.1")
	must(h.t, err)
	s.TLS = &tls.Config{Certificates: []tls.Certificate{*byAddress}, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		return ca.Certificate(hello.ServerName)
	}}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	for _, f := range adjust {
		f(s.Server)
	}
	s.StartTLS()
	h.t.Cleanup(s.Close)
	s.port = s.Listener.Addr().(*net.TCPAddr).Port
	s.url = fmt.Sprint("https://api.test:", s.port)
	s.caFile = h.write(fmt.Sprintf("%s/ca-%d.pem", h.dir, s.port), ca.PEM(), h.ownerUID, 0o644)
	return s
}

func hostOnly(address string) string {
	name, _, _ := net.SplitHostPort(address)
	return cmp.Or(name, address)
}

func carriesCanary(r *http.Request) bool {
	_, password, _ := r.BasicAuth()
	_, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	return slices.Contains([]string{password, token, r.Header.Get("Private-Token"), r.URL.Query().Get("key")}, canary)
}

// wantsCanary answers 401 to a request without the real value.
func wantsCanary(handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !carriesCanary(r) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		handler(w, r)
	}
}

func says(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, text) }
}

func (s *webService) requests() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.seen)
}

// network is the [network] table that trusts s, and leads api.test and names to it.
func (s *webService) network(names ...string) string {
	table := fmt.Sprintf("[network]\nca_files = [%q]\n", s.caFile)
	for _, name := range append(names, "api.test") {
		table += fmt.Sprintf("hosts.%q = \"127.0.0.1\"\n", name)
	}
	return table
}

// brokered is a whole policy for h.serve: a brokered grant on "token" for every
// path of s.url, with output and the stand-in in $TOKEN.
func (s *webService) brokered(keys ...string) string {
	return s.network() + grant("api", "brokered", "token",
		append(keys, `env = "TOKEN"`, "output = true", `rate = "100000/s"`, fmt.Sprintf(`http = ["%s/**"]`, s.url))...)
}

// proxy starts an HTTP proxy that tunnels every name to s, and returns the
// variable that points a daemon at it. With that, s can play a real host name.
func (s *webService) proxy(h *host) string {
	p := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		upstream, err := net.Dial("tcp", s.Listener.Addr().String())
		if err != nil {
			return
		}
		defer upstream.Close()
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(upstream, conn)
			upstream.Close()
		}()
		_, _ = io.Copy(conn, upstream)
	}))
	h.t.Cleanup(p.Close)
	return "HTTPS_PROXY=" + p.URL
}

// prints runs script with the item "token", and checks that it succeeds and
// that its output holds want.
func (c *client) prints(want, script string) string {
	c.t.Helper()
	got := c.output(c.exits(0, shell(script)), "stdout")
	if !strings.Contains(got, want) {
		c.t.Errorf("%s: want %q in %q", script, want, got)
	}
	return got
}
