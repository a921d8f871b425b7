package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress/rule"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestJudgeAddress(t *testing.T) {
	own := []net.Addr{&net.IPNet{IP: net.ParseIP("203.0.113.7")}, &net.IPNet{IP: net.ParseIP("10.9.9.9")}}
	for _, c := range []struct {
		addresses   string
		wild, exact bool
	}{
		{"203.0.113.8 2001:db8::1 64:ff9b::cb00:7108", true, true},
		{"10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::1", false, true},
		{"127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 0.0.0.0 0.1.2.3 :: 224.0.0.1 255.255.255.255 203.0.113.7 10.9.9.9", false, false},
		{"169.254.169.254 64:ff9b::a9fe:a9fe fe80::1%eth0 fd00:ec2::254 100.100.100.200 168.63.129.16", false, false},
	} {
		for text := range strings.FieldsSeq(c.addresses) {
			addr := netip.MustParseAddr(text)
			if wild, exact := judgeAddress(addr, false, own) == nil, judgeAddress(addr, true, own) == nil; wild != c.wild || exact != c.exact {
				t.Errorf("%s: allowed under a wildcard %v, by exact name %v", text, wild, exact)
			}
		}
	}
}

// greeter answers each connection with what it read, once that has ended.
func greeter(t *testing.T) uint16 {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			heard, _ := io.ReadAll(conn)
			fmt.Fprintf(conn, "hello %s", heard)
			conn.Close()
		}
	}()
	return uint16(l.Addr().(*net.TCPAddr).Port)
}

func greet(conn net.Conn) string {
	defer conn.Close()
	fmt.Fprint(conn, "you")
	_ = closeWrite(conn)
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

func TestLoopbackNeedsALiteralOrAHostsEntry(t *testing.T) {
	port := greeter(t)
	d := NewDialer(map[string]string{"db.test": "127.0.0.1"})
	for _, host := range []string{"127.0.0.1", "db.test"} {
		if got := greet(must(d.Dial(t.Context(), Target{Dest: rule.Dest{Host: host, Port: port}}))); got != "hello you" {
			t.Errorf("%s: got %q", host, got)
		}
	}
	_, err := d.Dial(t.Context(), Target{Dest: rule.Dest{Host: "localhost", Port: port}, Exact: true})
	if !errors.As(err, new(rule.Refusal)) {
		t.Errorf("a name led to loopback: %v", err)
	}
}

func TestProxy(t *testing.T) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Proxy-Authorization") != "Basic dTpw" {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s %s", r.Method, r.Host)
	}))
	defer proxy.Close()
	address := must(url.Parse(proxy.URL))
	d := &Dialer{proxy: http.ProxyURL(address)}
	target := Target{Dest: rule.Dest{Host: "localhost", Port: greeter(t)}, Exact: true, HTTPS: true}
	if _, err := d.Dial(t.Context(), target); err == nil || !strings.Contains(err.Error(), "407") {
		t.Errorf("got %v", err)
	}
	address.User = url.UserPassword("u", "p")
	if got := string(must(io.ReadAll(must(d.Dial(t.Context(), target))))); got != "CONNECT "+target.String() {
		t.Errorf("got %q", got)
	}
	target.Exact = false
	if _, err := d.Dial(t.Context(), target); !errors.As(err, new(rule.Refusal)) {
		t.Errorf("a wildcard led to loopback through the proxy: %v", err)
	}
}

func set(separate bool, grants ...string) rule.Set {
	s := rule.Set{Separate: separate}
	for _, text := range grants {
		g := rule.Grant{Keys: &rule.Keys{}}
		if err := toml.Unmarshal([]byte(text), g.Keys); err != nil {
			panic(err)
		}
		s.Grants = append(s.Grants, g)
	}
	return s
}

type teller struct{ dests []string }

func (b *teller) Setup() broker.Setup { return broker.Setup{Destinations: b.dests} }

func (*teller) Serve(_ context.Context, conn net.Conn, dest string) {
	if _, _ = io.ReadAll(conn); strings.HasPrefix(dest, "panic.") {
		panic("bad input")
	}
	fmt.Fprint(conn, "broker ", dest)
}

// A moved listener is on a free port of 127.0.0.1. Its connections claim to have
// arrived at the address last stored in at.
type moved struct {
	*net.TCPListener
	at chan netip.AddrPort
}

type movedConn struct {
	net.Conn
	at netip.AddrPort
}

func (l moved) Accept() (net.Conn, error) {
	conn, err := l.TCPListener.Accept()
	if err != nil {
		return nil, err
	}
	return movedConn{conn, <-l.at}, nil
}

func (c movedConn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.at) }

func TestRouter(t *testing.T) {
	port := greeter(t)
	var mu sync.Mutex
	var refused []string
	r := must(NewRouter(Config{
		Set:       set(false, fmt.Sprintf("connect = ['db.test:%d']\npublic = ['https://*.cdn.test/**', 'https://web.s3.test/**']", port)),
		Protocols: []Protocol{{0, &teller{[]string{"git.test:22", "*.s3.test:443"}}}},
		Web: func(_ context.Context, conn net.Conn, dest rule.Dest) {
			_, _ = io.ReadAll(conn)
			fmt.Fprint(conn, "web ", dest)
		},
		Dialer: NewDialer(map[string]string{"db.test": "127.0.0.1"}),
		Audit: func(e broker.Event) error {
			mu.Lock()
			defer mu.Unlock()
			if e.Refused != "" {
				refused = append(refused, e.Dest)
			}
			return nil
		},
	}))
	if want := []string{"0.0.0.0:443", fmt.Sprint("127.64.0.1:", port), "127.64.0.3:22"}; !slices.Equal(r.Listen(), want) ||
		r.Hosts() != "127.64.0.1 db.test\n127.64.0.2 web.s3.test\n127.64.0.3 git.test\n" || !r.Opaque() {
		t.Errorf("listens on %v for\n%s", r.Listen(), r.Hosts())
	}
	listener := moved{must(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener), make(chan netip.AddrPort, 1)}
	dns := must(net.ListenPacket("udp", "127.0.0.1:0"))
	ctx := t.Context()
	finish := r.Serve(ctx, []Listener{listener}, dns)
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", dns.LocalAddr().String())
	}}
	for _, c := range []struct {
		host string
		port uint16
		want string
	}{
		{"db.test", port, "hello you"},
		{"A.b.CDN.test", 443, "web a.b.cdn.test:443"},
		{"web.s3.test", 443, "web web.s3.test:443"},
		{"bucket.s3.test", 443, "broker bucket.s3.test:443"},
		{"panic.s3.test", 443, ""},
		{"git.test", 22, "broker git.test:22"},
		{"git.test", 443, ""},
	} {
		addrs := must(resolver.LookupNetIP(ctx, "ip", c.host+"."))
		listener.at <- netip.AddrPortFrom(addrs[0], c.port)
		if got := greet(must(net.Dial("tcp", listener.Addr().String()))); got != c.want || len(addrs) != 1 {
			t.Errorf("%s: got %q from %v", c.host, got, addrs)
		}
	}
	if _, err := resolver.LookupHost(ctx, "cdn.test."); err == nil {
		t.Error("a name outside the rules resolved")
	}
	listener.at <- netip.MustParseAddrPort("127.64.0.3:22")
	defer must(net.Dial("tcp", listener.Addr().String())).Close() // an idle client must not hold up the end
	finish()
	if want := []string{"panic.s3.test:443", "git.test:443", "cdn.test"}; !slices.Equal(refused, want) {
		t.Errorf("refused %v", refused)
	}
}

func TestBrokerNeedsEveryOtherGrantsLeave(t *testing.T) {
	for _, c := range []struct {
		set  rule.Set
		want int
	}{
		{set(false, "", ""), 0},
		{set(false, "", "public = ['https://db.test:5432/**']"), 0},
		{set(false, "", "connect = ['db.test:5432']"), 1},
		{set(true, "", ""), 1},
	} {
		r := must(NewRouter(Config{Set: c.set, Protocols: []Protocol{{0, &teller{[]string{"db.test:5432"}}}}}))
		if len(r.Listen()) != c.want {
			t.Errorf("%+v listens on %v", c.set, r.Listen())
		}
	}
}

func FuzzNameServer(f *testing.F) {
	f.Add([]byte("\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04test\x00\x00\x01\x00\x01"))
	f.Fuzz(func(t *testing.T, query []byte) {
		reply := answer(query, func(string) (netip.Addr, bool) { return localhost(), true })
		if reply != nil && answer(reply, nil) != nil {
			t.Error("a reply got a reply")
		}
	})
}
