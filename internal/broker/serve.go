package broker

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
)

// MaxHeaderBytes bounds the head of a request or a response.
const MaxHeaderBytes = 256 << 10

// ServeHTTP serves one connection, and returns when it and its handlers have ended.
func ServeHTTP(ctx context.Context, conn net.Conn, handle http.HandlerFunc) {
	listener := &oneConn{conn: conn, addr: conn.LocalAddr(), ended: make(chan struct{})}
	var handlers sync.WaitGroup
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlers.Add(1)
			defer handlers.Done()
			handle(w, r)
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				close(listener.ended)
			}
		},
		BaseContext:                  func(net.Listener) context.Context { return ctx },
		MaxHeaderBytes:               MaxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     log.New(io.Discard, "", 0), // its messages quote what peers sent
	}
	_ = server.Serve(listener)
	handlers.Wait() // an upgraded connection outlives the server
}

// oneConn is a listener that yields one connection, and fails once that ends.
type oneConn struct {
	conn  net.Conn
	addr  net.Addr
	ended chan struct{}
}

func (l *oneConn) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.ended
	return nil, net.ErrClosed
}

func (l *oneConn) Close() error { return nil }

func (l *oneConn) Addr() net.Addr { return l.addr }
