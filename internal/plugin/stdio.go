package plugin

import (
	"bytes"
	"context"
	"io"
	"sync/atomic"

	"github.com/mark3labs/mcp-go/client/transport"
)

// stdio tells a process that ended from one that was cut off, as the library does not.
type stdio struct {
	*transport.Stdio
	lines *shortLines
}

func (s stdio) SendRequest(ctx context.Context, req transport.JSONRPCRequest) (*transport.JSONRPCResponse, error) {
	reply, err := s.Stdio.SendRequest(ctx, req)
	if err != nil && s.lines.tooLong.Load() {
		err = transport.ErrMessageTooLarge
	}
	return reply, err
}

// shortLines fails on a line longer than maxMessage, which the library would buffer whole.
type shortLines struct {
	r       io.Reader
	line    int
	tooLong atomic.Bool
}

func (s *shortLines) Read(p []byte) (int, error) {
	if s.line > maxMessage {
		s.tooLong.Store(true)
		return 0, transport.ErrMessageTooLarge
	}
	n, err := s.r.Read(p)
	s.line += n
	if i := bytes.LastIndexByte(p[:n], '\n'); i >= 0 {
		s.line = n - i - 1
	}
	return n, err
}

// exitOnError makes a process that is gone look the same to a write as to a read.
type exitOnError struct{ io.WriteCloser }

func (w exitOnError) Write(p []byte) (int, error) {
	n, err := w.WriteCloser.Write(p)
	if err != nil {
		err = transport.ErrTransportClosed
	}
	return n, err
}
