package aws

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"
	"strings"
)

const (
	maxChunk   = 1 << 20 // SDKs send 64 to 128 KiB
	maxTrailer = 4 << 10
)

var errChunk = errors.New("the body is not in signed chunks of at most 1 MiB")

// chunks replaces the signatures in an S3 streaming upload. Each covers its
// chunk and the signature before it. No other byte changes, so the length holds.
type chunks struct {
	io.Closer
	from *bufio.Reader
	next func(kind string, hashes ...string) string
	out  bytes.Buffer
	err  error
}

func signChunks(body io.ReadCloser, s scope, key []byte, timestamp, previous string) io.ReadCloser {
	return &chunks{Closer: body, from: bufio.NewReader(body), next: func(kind string, hashes ...string) string {
		previous = s.sign(key, algorithm+kind, timestamp, append([]string{previous}, hashes...)...)
		return previous
	}}
}

func (c *chunks) Read(p []byte) (int, error) {
	if c.out.Len() == 0 && c.err == nil {
		if c.err = c.chunk(); errors.Is(c.err, errChunk) {
			c.out.Reset()
		}
	}
	if c.out.Len() == 0 {
		return 0, c.err
	}
	return c.out.Read(p)
}

// chunk reads "SIZE;chunk-signature=HEX\r\nDATA\r\n". It returns io.EOF after the last.
func (c *chunks) chunk() error {
	const marker = ";chunk-signature="
	line, _ := c.from.ReadSlice('\n')
	digits, old, _ := strings.Cut(string(line), marker)
	size, err := strconv.ParseUint(digits, 16, 32)
	if err != nil || size > maxChunk || len(old) != 64+len("\r\n") {
		return errChunk
	}
	c.out.Write(line)
	if _, err := io.CopyN(&c.out, c.from, int64(size)); err != nil {
		return errChunk
	}
	chunk := c.out.Bytes()
	copy(chunk[len(digits)+len(marker):], c.next("-PAYLOAD", hashOf(nil), hashOf(chunk[len(line):])))
	if size == 0 {
		return c.trailer()
	}
	if _, err := io.CopyN(&c.out, c.from, 2); err != nil {
		return errChunk
	}
	return nil
}

// trailer reads the checksum, if any, and its signature.
func (c *chunks) trailer() error {
	rest, err := io.ReadAll(io.LimitReader(c.from, maxTrailer))
	if err != nil || len(rest) == maxTrailer {
		return errChunk
	}
	if headers, old, ok := bytes.Cut(rest, []byte("x-amz-trailer-signature:")); ok {
		// SDKs differ in their line ends, but all sign "name:value\n".
		copy(old, c.next("-TRAILER", hashOf(append(bytes.Join(bytes.Fields(headers), []byte("\n")), '\n'))))
	}
	c.out.Write(rest)
	return io.EOF
}
