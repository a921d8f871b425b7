package mcp

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"abadge-sandbox/internal/wire"
)

// A session is the stdio transport. mcp-go's own has five workers and no limit
// on a line, answers a call that was cancelled, and cancels calls at EOF.
type session struct {
	initialized   atomic.Bool
	notifications chan mcp.JSONRPCNotification
	plugins       pluginTools

	writing sync.Mutex
	out     *json.Encoder
	broken  context.CancelCauseFunc

	mu       sync.Mutex
	inFlight map[string]context.CancelCauseFunc // by request id
}

func newSession(out io.Writer) *session {
	s := &session{
		notifications: make(chan mcp.JSONRPCNotification, 16), out: json.NewEncoder(out),
		inFlight: map[string]context.CancelCauseFunc{},
	}
	s.out.SetEscapeHTML(false)
	return s
}

func (s *session) SessionID() string { return "stdio" }
func (s *session) Initialize()       { s.initialized.Store(true) }
func (s *session) Initialized() bool { return s.initialized.Load() }

func (s *session) NotificationChannel() chan<- mcp.JSONRPCNotification { return s.notifications }

func (s *session) send(message mcp.JSONRPCMessage) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if err := s.out.Encode(message); err != nil {
		s.broken(err)
	}
}

func (s *session) fail(id mcp.RequestId, code int, message string) {
	s.send(mcp.NewJSONRPCError(id, code, message, nil))
}

func (s *session) serve(ctx context.Context, mcpServer *server.MCPServer, in io.Reader) error {
	ctx, s.broken = context.WithCancelCause(mcpServer.WithContext(ctx, s))
	defer s.broken(nil)
	if err := mcpServer.RegisterSession(ctx, s); err != nil {
		return err
	}
	finished := make(chan error, 1)
	go func() { finished <- s.read(ctx, mcpServer, bufio.NewReaderSize(in, 64<<10)) }()
	for {
		select {
		case n := <-s.notifications:
			s.send(n)
		case err := <-finished:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// envelope is as much of a message as the transport needs.
type envelope struct {
	ID     mcp.RequestId `json:"id"`
	Method mcp.MCPMethod `json:"method"`
}

var errCancelled = errors.New("cancelled by the client")

func (s *session) read(ctx context.Context, mcpServer *server.MCPServer, in *bufio.Reader) error {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A subscription has no end of its own.
	listening, stopListening := context.WithCancel(ctx)
	defer stopListening()
	for {
		line, tooLong, err := readLine(in)
		var e envelope
		switch {
		case tooLong:
			s.fail(leadingID(line), mcp.INVALID_REQUEST, wire.TooLarge().Message)
		case len(line) == 0:
		case !json.Valid(line):
			s.fail(e.ID, mcp.PARSE_ERROR, "want one JSON-RPC message on each line")
		case json.Unmarshal(line, &e) != nil:
			s.fail(leadingID(line), mcp.INVALID_REQUEST, "want one JSON-RPC object with a method and an id")
		case e.Method == mcp.MethodNotificationCancelled:
			s.cancel(line)
		case e.ID.IsNil() || e.Method == mcp.MethodInitialize:
			// In order: what follows depends on these.
			s.answer(ctx, mcpServer, e.ID, line)
		case e.Method == mcp.MethodSubscriptionsListen:
			s.dispatch(listening, &calls, mcpServer, e.ID, line)
		default:
			s.dispatch(ctx, &calls, mcpServer, e.ID, line)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// dispatch answers a request in the background. It is registered first, so that
// a cancellation on the very next line finds it.
func (s *session) dispatch(ctx context.Context, calls *sync.WaitGroup, mcpServer *server.MCPServer, id mcp.RequestId, line []byte) {
	ctx, cancel := context.WithCancelCause(ctx)
	s.mu.Lock()
	_, repeated := s.inFlight[id.String()]
	if !repeated {
		s.inFlight[id.String()] = cancel
	}
	s.mu.Unlock()
	if repeated {
		cancel(nil)
		s.fail(id, mcp.INVALID_REQUEST, "a request with that id is still in progress")
		return
	}
	calls.Go(func() {
		defer cancel(nil)
		s.answer(ctx, mcpServer, id, line)
	})
	// The next read blocks, and would hold the one processor until the runtime notices.
	runtime.Gosched()
}

func (s *session) answer(ctx context.Context, mcpServer *server.MCPServer, id mcp.RequestId, line []byte) {
	response := mcpServer.HandleMessage(ctx, line)
	s.mu.Lock()
	delete(s.inFlight, id.String())
	s.mu.Unlock()
	if response != nil && !errors.Is(context.Cause(ctx), errCancelled) {
		s.send(response)
	}
}

func (s *session) cancel(line []byte) {
	var n struct {
		Params struct {
			RequestID mcp.RequestId `json:"requestId"`
		} `json:"params"`
	}
	if json.Unmarshal(line, &n) != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if cancel := s.inFlight[n.Params.RequestID.String()]; cancel != nil {
		cancel(errCancelled)
	}
}

// readLine returns the next line without the space around it. Of a line past
// the limit it returns the start and skips the rest.
func readLine(in *bufio.Reader) (line []byte, tooLong bool, err error) {
	for {
		part, err := in.ReadSlice('\n')
		if tooLong = tooLong || len(line)+len(part) > wire.MaxRequest; !tooLong {
			line = append(line, part...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\ufeff"))), tooLong, err
		}
	}
}

// leadingID finds the id of a message that cannot be decoded whole, if it comes
// before the trouble, so that the client can match the error to its request.
func leadingID(line []byte) (id mcp.RequestId) {
	decoder := json.NewDecoder(bytes.NewReader(line))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return id
	}
	for {
		key, err := decoder.Token()
		var value json.RawMessage
		if err != nil || decoder.Decode(&value) != nil {
			return id
		}
		if key == "id" {
			_ = json.Unmarshal(value, &id)
			return id
		}
	}
}
