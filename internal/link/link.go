// Package link carries typed messages and file descriptors between the
// daemon's own processes, over a socket pair. A message is a four-byte length
// and that much JSON; its descriptors travel with the length.
package link

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// MaxFiles is the most descriptors that the kernel passes in one message.
const MaxFiles = 253

// Pair returns the two ends of a new link.
func Pair() (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "link"), os.NewFile(uintptr(fds[1]), "link"), nil
}

// Conn is one end of a link. Any goroutine may Send; one at a time may Receive.
type Conn struct {
	*net.UnixConn
	limit   int
	sending sync.Mutex
}

// New takes over f. It will refuse a message of more than limit bytes.
func New(f *os.File, limit int) (*Conn, error) {
	defer f.Close()
	c, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	unixConn, ok := c.(*net.UnixConn)
	if !ok {
		c.Close()
		return nil, errors.New("link: not a unix socket")
	}
	return &Conn{UnixConn: unixConn, limit: limit}, nil
}

// Send writes one message. The caller keeps its files.
func Send[M any](c *Conn, message M, files ...*os.File) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	frame := append(binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body))), body...)
	// A message may hold values.
	defer clear(body)
	defer clear(frame)
	var rights []byte
	if len(files) > 0 {
		fds := make([]int, len(files))
		for i, f := range files {
			fds[i] = int(f.Fd())
		}
		rights = unix.UnixRights(fds...)
	}
	c.sending.Lock()
	defer c.sending.Unlock()
	n, _, err := c.WriteMsgUnix(frame, rights, nil)
	if err == nil && n < len(frame) {
		_, err = c.Write(frame[n:])
	}
	return err
}

// Receive reads one message and no byte more, so that a link can change hands
// between messages. A field that M lacks is an error.
func Receive[M any](c *Conn) (message M, files []*os.File, err error) {
	defer func() {
		if err != nil {
			Close(files)
			files = nil
		}
	}()
	var head [4]byte
	control := make([]byte, unix.CmsgSpace(4*MaxFiles))
	n, controlLen, flags, _, err := c.ReadMsgUnix(head[:], control)
	if err != nil {
		return message, nil, err
	}
	if files, err = received(control[:controlLen]); err != nil {
		return message, files, err
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return message, files, errors.New("link: descriptors were lost")
	}
	if _, err := io.ReadFull(c, head[n:]); err != nil {
		return message, files, err
	}
	size := binary.BigEndian.Uint32(head[:])
	if int64(size) > int64(c.limit) {
		return message, files, fmt.Errorf("link: a message is over the limit of %d bytes", c.limit)
	}
	body := make([]byte, size)
	defer clear(body)
	if _, err := io.ReadFull(c, body); err != nil {
		return message, files, err
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if decoder.Decode(&message) != nil || decoder.InputOffset() != int64(size) {
		// The decoder's own error may quote the message.
		return message, files, errors.New("link: malformed message")
	}
	return message, files, nil
}

func received(control []byte) (files []*os.File, err error) {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil {
		return nil, err
	}
	for _, m := range messages {
		fds, err := unix.ParseUnixRights(&m)
		if err != nil {
			return files, err
		}
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "received"))
		}
	}
	return files, nil
}

// Close closes each of files.
func Close(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}
