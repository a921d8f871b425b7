package keeper

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/egress/rule"
)

// transport returns what the keeper reaches Vault or a plugin with. ca is the key
// in Sources of the only authorities to trust; if it is empty they are the host's
// and [network]'s. Each new connection goes by the files of that moment.
func (k *Keeper) transport(ca string) *http.Transport {
	dial := func(ctx context.Context, address string, https bool) (net.Conn, error) {
		dest, err := rule.ParseDest(address)
		if err != nil {
			return nil, err
		}
		p, _ := k.livePolicy()
		return egress.NewDialer(p.Network.Hosts).Dial(ctx, egress.Target{Dest: dest, Exact: true, HTTPS: https})
	}
	return &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return dial(ctx, address, false) },
		DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
			defer cancel()
			names := []string{ca}
			if p, _ := k.livePolicy(); ca == "" {
				names = p.Network.CAFiles
			}
			files, err := k.readCAs(names...)
			if err != nil {
				return nil, rule.Refusal(err.Error())
			}
			conn, err := dial(ctx, address, true)
			if err != nil {
				return nil, err
			}
			host, _, _ := net.SplitHostPort(address)
			secured := tls.Client(conn, &tls.Config{ServerName: host, RootCAs: egress.Roots(ca == "", files...)(), NextProtos: []string{"h2", "http/1.1"}})
			if err := secured.HandshakeContext(ctx); err != nil {
				conn.Close()
				return nil, err
			}
			return secured, nil
		},
		ForceAttemptHTTP2:      true,
		IdleConnTimeout:        time.Minute,
		MaxIdleConnsPerHost:    8,
		MaxResponseHeaderBytes: 64 << 10,
		// A connection that died in silence would otherwise take every later request.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
	}
}
