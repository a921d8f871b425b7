package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNoDaemon reports that no daemon took the connection, so nothing was sent.
var ErrNoDaemon = Fault("the abadge-sandbox daemon is not running; the operator starts it with 'abadge-sandbox daemon'")

// Client calls the keeper. It connects anew for each call, so it outlives a
// restart of the daemon, and it never sends a request a second time.
type Client struct {
	Sockets        []string  // tried in order; "@name" is an abstract socket
	Stdout, Stderr io.Writer // for the output of a Shell request
}

// Call sends op with typed arguments and decodes the result.
func Call[Result, Args any](ctx context.Context, c *Client, op Op, args Args, shell *Shell) (Result, error) {
	var result Result
	data, err := marshal(args)
	if err != nil {
		return result, err
	}
	if data, err = c.Do(ctx, Request{Op: op, Args: data, Shell: shell}); err != nil {
		return result, err
	}
	return result, json.Unmarshal(data, &result)
}

// marshal is json.Marshal with a line end, and without the escapes for HTML,
// which would make a request up to six times as long.
func marshal[T any](v T) ([]byte, error) {
	var b bytes.Buffer
	encoder := json.NewEncoder(&b)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(v)
	return b.Bytes(), err
}

// Do sends one request. Unless ctx ends or output cannot be written, an error
// is an *Error.
func (c *Client) Do(ctx context.Context, request Request) (json.RawMessage, error) {
	line, err := marshal(request)
	if err != nil {
		return nil, Invalid("want one JSON object")
	} else if len(line) > MaxRequest {
		return nil, TooLarge()
	}
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// The keeper may refuse before it has read everything, so a failed write
	// is no reason not to look for the reply.
	_, writeErr := conn.Write(line)
	for decoder := json.NewDecoder(conn); ; {
		var reply Reply
		err := decoder.Decode(&reply)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case err != nil && writeErr != nil:
			return nil, ErrNoDaemon
		case err != nil && request.Op.readsOnly():
			return nil, Fault("the daemon was lost during the call; try again")
		case err != nil:
			return nil, Lost()
		case reply.Error != nil:
			return nil, reply.Error
		case reply.Result != nil:
			return reply.Result, nil
		case reply.Stdout != nil && c.Stdout != nil:
			_, err = c.Stdout.Write(reply.Stdout)
		case reply.Stderr != nil && c.Stderr != nil:
			_, err = c.Stderr.Write(reply.Stderr)
		}
		if err != nil {
			return nil, err
		}
	}
}

func (op Op) readsOnly() bool {
	return op == OpStatus || strings.HasPrefix(string(op), "list_") || strings.HasPrefix(string(op), "get_") || op == OpReadOutput
}

func (c *Client) dial() (conn *os.File, err error) {
	failure := ErrNoDaemon
	for _, path := range c.Sockets {
		if conn, err = dial(path); err == nil {
			return conn, nil
		} else if errors.Is(err, os.ErrPermission) {
			failure = Fault("this account may not reach the daemon's socket")
		}
	}
	return nil, failure
}

// dial connects in blocking mode. Package net does not, and so fails when the
// listener's backlog is full for a moment.
func dial(path string) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = viaDirectory(path, func(short string) error {
		for {
			if err := unix.Connect(fd, &unix.SockaddrUnix{Name: short}); !errors.Is(err, unix.EINTR) {
				return err
			}
		}
	})
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "daemon"), nil
}

// Listen binds the keeper's socket.
func Listen(path string) (listener *net.UnixListener, err error) {
	err = viaDirectory(path, func(short string) error {
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: short}); err == nil {
			listener.SetUnlinkOnClose(false)
		}
		return err
	})
	return listener, err
}

// viaDirectory calls use with a name for path that fits the 108 bytes of a
// socket address however deep the directory is.
func viaDirectory(path string, use func(short string) error) error {
	if strings.HasPrefix(path, "@") {
		return use(path)
	}
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path)))
}
