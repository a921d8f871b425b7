package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"html"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	minEncoded = 4   // a shorter encoding would match ordinary text
	minLine    = 32  // a line of a value this long gives the value away
	maxLines   = 256 // lines of one value that are sought on their own
	maxNested  = 4 << 10
)

// A form is one way to write a value.
type form struct {
	text []byte
	// In base64, the character before or after text may hold bits of the value
	// mixed with bits of its neighbour. It is not compared, but it is masked.
	before, after bool
}

func (f form) span(data []byte, from int) span {
	s := span{from, from + len(f.text)}
	if f.before && s.from > 0 && isBase64(data[s.from-1]) {
		s.from--
	}
	if f.after && s.to < len(data) && isBase64(data[s.to]) {
		s.to++
	}
	return s
}

type formSet []form

func (s *formSet) add(f form) {
	if !slices.ContainsFunc(*s, func(g form) bool { return bytes.Equal(f.text, g.text) }) {
		*s = append(*s, f)
	}
}

func formsOf(value []byte) formSet {
	// Shells and servers drop the white space around a value.
	if trimmed := bytes.TrimSpace(value); len(trimmed) > 0 {
		value = trimmed
	}
	if len(value) == 0 {
		return nil
	}
	var s formSet
	s.addEscaped(form{text: bytes.Clone(value)})
	s.add(form{text: []byte(html.EscapeString(string(value)))})
	if digits := hex.AppendEncode(nil, value); len(digits) >= minEncoded {
		s.add(form{text: digits})
		s.add(form{text: bytes.ToUpper(digits)})
	}
	for lead := range 3 {
		shifted := append(make([]byte, lead), value...)
		from, to := (lead*8+5)/6, len(shifted)*8/6
		if to-from < minEncoded {
			continue
		}
		for _, enc := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
			f := form{enc.AppendEncode(nil, shifted)[from:to], lead > 0, len(shifted)%3 != 0}
			if len(value) <= maxNested && enc == base64.RawStdEncoding {
				s.addEscaped(f)
			} else {
				s.add(f)
			}
		}
		clear(shifted)
	}
	// Single lines catch a key that was indented, joined or given other line ends.
	lines := 0
	for line := range bytes.Lines(value) {
		line = bytes.TrimSpace(line)
		if len(line) >= minLine && !bytes.HasPrefix(line, []byte("-----")) && lines < maxLines {
			s.add(form{text: bytes.Clone(line)})
			lines++
		}
	}
	return s
}

// addEscaped adds f as it is and as the common URL and JSON encoders write it.
// They differ in which characters they escape and in the case of hex digits.
func (s *formSet) addEscaped(f form) {
	s.add(f)
	plain := f.text
	if !slices.ContainsFunc(plain, func(c byte) bool { return !isAlnum(c) }) {
		return
	}
	for _, digits := range []string{"0123456789ABCDEF", "0123456789abcdef"} {
		for _, safe := range []string{"", "-_.", "-_.~", "-_.*", "-_.~/", "-_.~!*'()", "-_.~$&+=:@", "-_.~!*'();/?:@&=+$,#"} {
			f.text = escapeURL(plain, safe, digits)
			s.add(f)
			f.text = bytes.ReplaceAll(f.text, []byte("%20"), []byte("+"))
			s.add(f)
		}
		if !utf8.Valid(plain) {
			continue
		}
		for _, also := range []string{"", "/", "<>&", "<>&='", "<>&'+`\""} {
			for _, ascii := range []bool{false, true} {
				f.text = escapeJSON(plain, also, digits, ascii)
				s.add(f)
			}
		}
	}
}

func escapeURL(text []byte, safe, digits string) []byte {
	out := make([]byte, 0, len(text)+8)
	for _, c := range text {
		if isAlnum(c) || strings.IndexByte(safe, c) >= 0 {
			out = append(out, c)
		} else {
			out = append(out, '%', digits[c>>4], digits[c&15])
		}
	}
	return out
}

// escapeJSON escapes what JSON requires, the characters in also and, if ascii
// is set, everything past ASCII.
func escapeJSON(text []byte, also, digits string, ascii bool) []byte {
	out := make([]byte, 0, len(text)+8)
	for _, r := range string(text) {
		extra := strings.ContainsRune(also, r)
		short := strings.IndexRune("\"\\\b\f\n\r\t", r)
		switch {
		case extra && r == '/':
			out = append(out, '\\', '/')
		case !extra && short >= 0:
			out = append(out, '\\', `"\bfnrt`[short])
		case extra || r < ' ' || ascii && r >= utf8.RuneSelf:
			for _, u := range utf16.AppendRune(nil, r) {
				out = append(out, '\\', 'u', digits[u>>12], digits[u>>8&15], digits[u>>4&15], digits[u&15])
			}
		default:
			out = utf8.AppendRune(out, r)
		}
	}
	return out
}

func isAlnum(c byte) bool { return c|0x20-'a' < 26 || c-'0' < 10 }

func isBase64(c byte) bool { return isAlnum(c) || c == '+' || c == '/' || c == '-' || c == '_' }

func isControl(r rune) bool { return r < ' ' && r != '\t' }
