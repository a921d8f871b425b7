// Package egress is a sandbox's only way to the network. The sandbox has just a
// loopback interface. Each allowed name gets an address on it, and the keeper
// serves the listeners there: it passes opaque TCP on, or hands the connection
// to a broker. Every upstream connection goes through the address guard.
package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"syscall"
	"time"

	"abadge-sandbox/internal/egress/rule"
)

const dialTimeout = 30 * time.Second

// A Dialer connects to upstreams through the address guard and the host's proxy.
type Dialer struct {
	hosts map[string]string
	proxy func(*http.Request) (*url.URL, error)
}

// NewDialer returns a Dialer that knows the fixed addresses of [network] hosts,
// and takes HTTPS_PROXY and NO_PROXY from the environment.
func NewDialer(hosts map[string]string) *Dialer {
	return &Dialer{hosts, http.ProxyFromEnvironment}
}

// A Target is an upstream and what the policy says of it.
type Target struct {
	rule.Dest
	Exact bool // the policy names it outright, not by a wildcard
	HTTPS bool // the proxy applies even if the port is not 443
}

// Dial connects to t. If the guard refuses, the error is a rule.Refusal.
func (d *Dialer) Dial(ctx context.Context, t Target) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	var direct net.Dialer
	if fixed, ok := d.hosts[t.Host]; ok {
		return direct.DialContext(ctx, "tcp", net.JoinHostPort(fixed, fmt.Sprint(t.Port)))
	}
	if t.HTTPS || t.Port == 443 {
		proxy, err := d.proxy(&http.Request{URL: &url.URL{Scheme: "https", Host: t.String()}})
		if err != nil {
			return nil, errors.New("HTTPS_PROXY is not a URL")
		}
		if proxy != nil {
			return dialByProxy(ctx, proxy, t)
		}
	}
	if _, err := netip.ParseAddr(t.Host); err != nil {
		// Judged between resolving and connecting, so a name that changes its
		// answer gains nothing.
		direct.Control = func(_, address string, _ syscall.RawConn) error {
			addr, err := netip.ParseAddrPort(address)
			if err != nil {
				return err
			}
			return guard(addr.Addr(), t.Exact)
		}
	}
	return direct.DialContext(ctx, "tcp", t.String())
}

func dialByProxy(ctx context.Context, proxy *url.URL, t Target) (net.Conn, error) {
	if err := guardProxied(ctx, t); err != nil {
		return nil, err
	}
	dial := new(net.Dialer).DialContext
	switch proxy.Scheme {
	case "http":
	case "https":
		dial = new(tls.Dialer).DialContext
	default:
		return nil, errors.New("HTTPS_PROXY must be an http or https URL")
	}
	conn, err := dial(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), rule.DefaultPort(proxy.Scheme == "https"))))
	if err != nil {
		return nil, fmt.Errorf("reach the proxy: %w", err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: t.String()}, Host: t.String(), Header: http.Header{}}
	if proxy.User != nil {
		password, _ := proxy.User.Password()
		req.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(proxy.User.Username()+":"+password)))
	}
	var resp *http.Response
	reader := bufio.NewReader(conn)
	if err = req.Write(conn); err == nil {
		resp, err = http.ReadResponse(reader, req)
	}
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("status %d", resp.StatusCode)
	}
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("the proxy made no tunnel: %w", err)
	}
	return tunnel{conn, reader}, nil
}

// guardProxied judges what the name means here. The proxy resolves it again,
// and may be the only one that can, so a name that is unknown here passes.
func guardProxied(ctx context.Context, t Target) error {
	if t.Exact {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", t.Host)
	for _, addr := range addrs {
		if err := guard(addr, false); err != nil {
			return err
		}
	}
	return nil
}

// A tunnel keeps the bytes that arrived together with the proxy's answer.
type tunnel struct {
	net.Conn
	reader *bufio.Reader
}

func (t tunnel) Read(p []byte) (int, error) { return t.reader.Read(p) }

func (t tunnel) CloseWrite() error { return closeWrite(t.Conn) }

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}
