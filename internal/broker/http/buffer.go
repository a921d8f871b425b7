package http

import (
	"bufio"
	"io"
	"net"
	"sync"
)

// TLS makes a system call for each record of 16 KiB, which is most of the cost
// of a large download. These types let one call carry many records.

const bufferSize = 256 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// buffers is an httputil.BufferPool.
type buffers struct{}

func (buffers) Get() []byte { return bufferPool.Get().(*[bufferSize]byte)[:] }

func (buffers) Put(b []byte) { bufferPool.Put((*[bufferSize]byte)(b)) }

type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func readAhead(conn net.Conn) net.Conn {
	return bufferedConn{conn, bufio.NewReaderSize(conn, bufferSize)}
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// A filling reader returns only full buffers, which suits a large file but not
// a stream of events.
type filling struct{ io.ReadCloser }

func (f filling) Read(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = f.ReadCloser.Read(p[n:])
		n += more
	}
	return n, err
}

// A gathered connection joins the writes between gather and send.
type gathered struct {
	net.Conn
	mu        sync.Mutex
	gathering bool
	buf       []byte
}

func (c *gathered) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.gathering {
		return c.Conn.Write(p)
	}
	c.buf = append(c.buf, p...)
	return len(p), nil
}

func (c *gathered) gather() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gathering = true
}

func (c *gathered) send() (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.buf) > 0 {
		_, err = c.Conn.Write(c.buf)
	}
	c.gathering, c.buf = false, c.buf[:0]
	return err
}
