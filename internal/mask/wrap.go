package mask

import "bytes"

// wrapWidth is the shortest line that encoders wrap at: 60 for xxd -p and Ruby,
// 64 for PEM, 76 for MIME and base64(1).
const wrapWidth = 60

// isWrap reports whether data[i] is part of a line end that follows a full line
// of base64 or hex.
func isWrap(data []byte, i int) bool {
	if data[i] == '\n' && i > 0 && data[i-1] == '\r' {
		i--
	}
	if i < wrapWidth || data[i] != '\n' && data[i] != '\r' {
		return false
	}
	for j := i - 1; j >= i-wrapWidth; j-- {
		if !isBase64(data[j]) {
			return false
		}
	}
	return true
}

// A line is a range of joined text, which stood shift bytes later in the data.
type line struct{ from, to, shift int }

// unwrap returns data without its wraps, or nil if it has none.
func unwrap(data []byte) (joined []byte, lines []line) {
	start := 0
	keep := func(text []byte) {
		lines = append(lines, line{len(joined), len(joined) + len(text), start - len(joined)})
		joined = append(joined, text...)
	}
	// A line end in the first wrapWidth bytes of a line is no wrap: skip them.
	for at := wrapWidth; at < len(data); at += wrapWidth + 1 {
		i := bytes.IndexByte(data[at:], '\n')
		if i < 0 {
			break
		}
		if at += i; isWrap(data, at) {
			if joined == nil {
				joined = make([]byte, 0, len(data))
			}
			keep(bytes.TrimSuffix(data[start:at], []byte("\r")))
			start = at + 1
		}
	}
	if joined != nil {
		keep(data[start:])
	}
	return joined, lines
}
