package plugin

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"abadge-sandbox/internal/egress/rule"
)

// maxMessage bounds one message from an upstream.
const maxMessage = 8 << 20

var (
	errUnauthorized = errors.New("it refused the credential (HTTP 401)")
	errSessionEnded = errors.New("it ended the session (HTTP 404)")
	errTimeout      = errors.New("it did not answer in time")
)

// A session is one connection to an upstream, as one account. The library does
// the framing and the handshake. Requests bypass its client, which would repeat
// a call that asks for input and would reshape schemas.
type session struct {
	transport transport.Interface
	version   string
	stateful  bool // the HTTP server gave it an id
	close     func()
	lastID    atomic.Int64
	users     int // guarded by Client.mu
}

func clientInfo() mcp.Implementation { return mcp.Implementation{Name: "abadge-sandbox", Version: "1"} }

func (c *Client) connect(t *token) (*session, error) {
	s, err := c.handshake(t, mcp.LATEST_PROTOCOL_VERSION)
	if errors.Is(err, ErrExited) {
		// Some stdio servers exit if the first request is not initialize.
		s, err = c.handshake(t, mcp.LATEST_LEGACY_PROTOCOL_VERSION)
	}
	if errors.Is(err, errUnauthorized) {
		t.refused.Store(true)
	}
	return s, err
}

func (c *Client) handshake(t *token, version string) (*session, error) {
	ctx, cancel := context.WithTimeout(c.life, setupTimeout)
	defer cancel()
	s, err := c.open(ctx)
	if err != nil {
		return nil, err
	}
	// A write to a process that does not read ignores ctx.
	disarm := context.AfterFunc(ctx, s.close)
	x := &exchange{token: t}
	upstream := client.NewClient(s.transport)
	// Not upstream.Start: its handler would start a goroutine for each request
	// that a server sends. With none, they are declined one at a time.
	if err = s.transport.Start(c.life); err == nil {
		ctx := context.WithValue(ctx, exchangeKey{}, x)
		hello := mcp.InitializeRequest{Params: mcp.InitializeParams{ProtocolVersion: version, ClientInfo: clientInfo()}}
		_, err = upstream.Initialize(ctx, hello)
		if _, ok := errors.AsType[mcp.UnsupportedProtocolVersionError](err); ok {
			// The library gives up on a server that knows of 2026-07-28 and declines it.
			hello.Params.ProtocolVersion = mcp.LATEST_LEGACY_PROTOCOL_VERSION
			_, err = upstream.Initialize(ctx, hello)
		}
	}
	if !disarm() {
		err = ctx.Err()
	}
	if err != nil {
		s.close()
		return nil, describe(err, x.last.Load())
	}
	s.version, s.stateful = upstream.ProtocolVersion(), s.transport.GetSessionId() != ""
	s.lastID.Store(100) // past the handshake's
	return s, nil
}

func (c *Client) open(ctx context.Context) (*session, error) {
	quiet := slog.New(slog.DiscardHandler) // the library logs what upstreams say
	if c.settings.URL != "" {
		t, err := transport.NewStreamableHTTP(c.settings.URL,
			transport.WithHTTPBasicClient(&http.Client{Transport: authorized{c.host.Transport}, CheckRedirect: noRedirect}),
			transport.WithHTTPMaxMessageBytes(maxMessage),
			transport.WithHTTPLogger(quiet))
		return &session{transport: t, close: func() { _ = t.Close() }}, err
	}
	p, err := c.host.Start(ctx)
	if err != nil {
		return nil, err
	}
	lines := &shortLines{r: p.Stdout}
	t := transport.NewIO(lines, exitOnError{p.Stdin}, nil)
	transport.WithCommandLogger(quiet)(t)
	return &session{transport: stdio{t, lines}, close: sync.OnceFunc(func() {
		p.Stop()
		_ = t.Close()
	})}, nil
}

// params are those of tools/list and tools/call.
type params struct {
	Cursor    string                     `json:"cursor,omitempty"`
	Name      string                     `json:"name,omitempty"`
	Arguments json.RawMessage            `json:"arguments,omitempty"`
	Meta      map[string]json.RawMessage `json:"_meta,omitempty"`
}

// request sends one request, once. schema is the called tool's, if any.
func (l lease) request(ctx context.Context, method mcp.MCPMethod, p params, schema json.RawMessage) (*transport.JSONRPCResponse, error) {
	req, err := l.newRequest(method, p, schema)
	if err != nil {
		return nil, err
	}
	x := &exchange{token: l.token}
	var reply *transport.JSONRPCResponse
	done := make(chan error, 1)
	go func() { // because a write to a process that does not read ignores ctx
		var err error
		reply, err = l.transport.SendRequest(context.WithValue(ctx, exchangeKey{}, x), req)
		done <- err
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	switch status := x.first.Load(); {
	case l.stateful && errors.Is(err, transport.ErrSessionTerminated) && (status == http.StatusNotFound || status == 0):
		return nil, errSessionEnded
	case err != nil || status >= 500:
		if ctx.Err() != nil {
			go l.cancel(req.ID)
		}
		return nil, describe(err, status)
	}
	return reply, nil
}

func (s *session) newRequest(method mcp.MCPMethod, p params, schema json.RawMessage) (transport.JSONRPCRequest, error) {
	modern := mcp.IsModernProtocol(s.version)
	if modern {
		version, _ := json.Marshal(s.version)
		info, _ := json.Marshal(clientInfo())
		p.Meta = map[string]json.RawMessage{
			mcp.MetaKeyProtocolVersion:    version,
			mcp.MetaKeyClientInfo:         info,
			mcp.MetaKeyClientCapabilities: json.RawMessage("{}"),
		}
	}
	body, err := json.Marshal(p)
	header := http.Header{}
	if modern {
		for name, value := range mcp.StandardHeaders(s.version, method, body) {
			header.Set(name, value)
		}
		for name, value := range mcp.GenerateParamHeaders(&mcp.Tool{RawInputSchema: schema}, body) {
			header.Set(name, value)
		}
	}
	return transport.JSONRPCRequest{
		JSONRPC: mcp.JSONRPC_VERSION,
		ID:      mcp.NewRequestId(s.lastID.Add(1)),
		Method:  string(method),
		Params:  json.RawMessage(body),
		Header:  header,
	}, err
}

// cancel asks the upstream to stop work on a request.
func (l lease) cancel(id mcp.RequestId) {
	if l.token != nil && !l.stateful {
		return // with no session, closing the stream has said so
	}
	ctx, cancel := context.WithTimeout(context.WithValue(context.Background(), exchangeKey{}, &exchange{token: l.token}), 5*time.Second)
	defer cancel()
	note := mcp.JSONRPCNotification{JSONRPC: mcp.JSONRPC_VERSION}
	note.Method = string(mcp.MethodNotificationCancelled)
	note.Params.AdditionalFields = map[string]any{"requestId": id}
	_ = l.transport.SendNotification(ctx, note)
}

// describe replaces an error of the library, which may quote the upstream, with
// words of our own.
func describe(err error, status int32) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, network := errors.AsType[*net.OpError](err)
	refusal, guarded := errors.AsType[rule.Refusal](err)
	switch {
	case status == http.StatusUnauthorized:
		return errUnauthorized
	case status >= 300:
		return fmt.Errorf("it answered HTTP %d", status)
	case errors.Is(err, context.DeadlineExceeded):
		return errTimeout
	case errors.Is(err, context.Canceled):
		return errors.New("the call was cancelled or withdrawn")
	case errors.Is(err, transport.ErrMessageTooLarge):
		return errors.New("it sent a message over 8 MiB")
	case errors.Is(err, transport.ErrTransportClosed):
		return ErrExited
	case guarded:
		return refusal
	case untrusted:
		return errors.New("its certificate is not trusted for its address; check ca_file")
	case network || status < 0:
		return errors.New("it is unreachable, or dropped the connection")
	}
	return errors.New("its answer was cut short or malformed")
}
