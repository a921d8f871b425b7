// Package plugintest has upstreams for tests: an MCP server built on the
// official SDK that counts what arrives, and an OAuth 2 token endpoint.
package plugintest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// The two eras of the protocol.
const (
	Handshake = "2025-11-25" // initialize, then a session
	Stateless = "2026-07-28"
)

// Request is what arrived in one HTTP request.
type Request struct {
	Method string // MCP's, or else HTTP's
	Tool   string
	Header http.Header
}

// An Interceptor may answer a request itself, and may call serve.
type Interceptor func(w http.ResponseWriter, r Request, serve func(http.ResponseWriter))

// Server is an MCP server that speaks one version. It starts with the tools
// "echo", which returns its arguments, and "wait", which ends only if cancelled.
type Server struct {
	*mcp.Server
	Waiting   chan struct{} // receives when a call of "wait" has arrived
	Cancelled chan struct{} // and when it was cancelled

	version string

	mu        sync.Mutex
	calls     map[string]int
	requests  []Request
	intercept Interceptor
	handler   http.Handler
}

// NewServer returns a server that is not listening yet.
func NewServer(version string) *Server {
	s := &Server{version: version, calls: map[string]int{}, Waiting: make(chan struct{}, 64), Cancelled: make(chan struct{}, 64)}
	s.Server = mcp.NewServer(&mcp.Implementation{Name: "upstream", Version: "1"},
		&mcp.ServerOptions{SupportedProtocolVersions: []string{version}, PageSize: 5})
	s.Tool("echo", "", func(_ context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return Text(string(req.Params.Arguments)), nil
	})
	s.Tool("wait", "", func(ctx context.Context, _ *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		s.Waiting <- struct{}{}
		<-ctx.Done()
		s.Cancelled <- struct{}{}
		return nil, ctx.Err()
	})
	return s
}

// Text returns a result of one text block.
func Text(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

// Tool adds or replaces a tool. With no handler it answers "ok".
func (s *Server) Tool(name, schema string, handler mcp.ToolHandler) {
	tool := &mcp.Tool{Name: name, Description: "About " + name, InputSchema: json.RawMessage(cmp.Or(schema, `{"type":"object"}`))}
	s.AddTool(tool, func(ctx context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		s.mu.Lock()
		s.calls[name]++
		s.mu.Unlock()
		if handler == nil {
			return Text("ok"), nil
		}
		return handler(ctx, req)
	})
}

// Calls returns how often a tool has run.
func (s *Server) Calls(tool string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[tool]
}

// Requests returns the HTTP requests since it was last called, intercepted or not.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests := s.requests
	s.requests = nil
	return requests
}

// Intercept puts f before the HTTP server; nil removes it.
func (s *Server) Intercept(f Interceptor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = f
}

// ForgetSessions does to HTTP sessions what a restart would.
func (s *Server) ForgetSessions() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handler = mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return s.Server },
		&mcp.StreamableHTTPOptions{
			Stateless: s.version == Stateless, PropagateRequestCancellation: true,
			DisableLocalhostProtection: true, // tests reach it under other names
		})
}

// Listen serves Streamable HTTP over TLS on loopback until the test ends.
func (s *Server) Listen(t testing.TB, http2 bool) *httptest.Server {
	s.ForgetSessions()
	server := httptest.NewUnstartedServer(s)
	server.EnableHTTP2 = http2
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server
}

func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	req.Body = io.NopCloser(bytes.NewReader(body))
	var message struct {
		Method string
		Params struct{ Name string }
	}
	_ = json.Unmarshal(body, &message) // not every request has a body
	r := Request{Method: cmp.Or(message.Method, req.Method), Tool: message.Params.Name, Header: req.Header.Clone()}

	s.mu.Lock()
	s.requests = append(s.requests, r)
	intercept, handler := s.intercept, s.handler
	s.mu.Unlock()
	serve := func(w http.ResponseWriter) { handler.ServeHTTP(w, req) }
	if intercept == nil {
		serve(w)
		return
	}
	intercept(w, r, serve)
}

// Count returns how many of requests have the method.
func Count(requests []Request, method string) int {
	return len(slices.DeleteFunc(slices.Clone(requests), func(r Request) bool { return r.Method != method }))
}
