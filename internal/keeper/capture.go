package keeper

import (
	"bytes"
	"fmt"
	"sync"
	"unicode/utf8"
)

// countedBytes is how much of a stream is looked at for lines.
const countedBytes = 8192

// A counter is all that remains of a stream that no grant shows.
type counter struct {
	total    int64
	ends     int
	openLine bool
}

func (c *counter) count(p []byte) {
	if room := countedBytes - c.total; room > 0 && len(p) > 0 {
		head := p[:min(int64(len(p)), room)]
		c.ends += bytes.Count(head, []byte("\n"))
		c.openLine = head[len(head)-1] != '\n'
	}
	c.total += int64(len(p))
}

func (c *counter) lines() int {
	if c.openLine {
		return c.ends + 1
	}
	return c.ends
}

func (c *counter) truncated() bool { return c.total > countedBytes }

// keptHalf is how much of a stream's start is kept, and how much of its end.
const keptHalf = 512 << 10

// A capture keeps the start and the end of a stream. Offsets count in the whole
// stream, so they stay good while it grows. A nil capture is empty.
type capture struct {
	mu    sync.Mutex
	start []byte
	end   []byte // a ring, once it is full
	total int64
	gone  bool
}

func (c *capture) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for rest := p; len(rest) > 0 && !c.gone; {
		var n int
		switch {
		case len(c.start) < keptHalf:
			n = min(len(rest), keptHalf-len(c.start))
			c.start = append(c.start, rest[:n]...)
		case len(c.end) < keptHalf:
			n = min(len(rest), keptHalf-len(c.end))
			c.end = append(c.end, rest[:n]...)
		default:
			n = copy(c.end[c.total%keptHalf:], rest)
		}
		rest, c.total = rest[n:], c.total+int64(n)
	}
	return len(p), nil
}

// read returns about limit bytes from offset on, in whole characters. In place
// of the part that was not kept it puts a line that says so.
func (c *capture) read(offset int64, limit int) (text []byte, next int64, more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	endsAt := c.total - int64(len(c.end))
	for next = offset; next < c.total; next++ {
		var b byte
		switch {
		case next < int64(len(c.start)):
			b = c.start[next]
		case next >= endsAt:
			b = c.end[next%keptHalf]
		default:
			text = fmt.Appendf(text, "\n[%d bytes were not kept]\n", endsAt-next)
			next = endsAt - 1
			continue
		}
		if len(text) >= limit && (utf8.RuneStart(b) || len(text) >= limit+utf8.UTFMax) {
			break
		}
		text = append(text, b)
	}
	return text, next, next < c.total
}

func (c *capture) drop() {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.start)
	clear(c.end)
	c.start, c.end, c.total, c.gone = nil, nil, 0, true
}

func (c *capture) dropped() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.gone
}

func (c *capture) size() int {
	if c == nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.start) + len(c.end)
}
