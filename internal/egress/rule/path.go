package rule

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
)

// A Path is a request's path in the one form that is both judged and sent.
type Path struct {
	escaped  string
	segments []string // decoded; a final slash gives an empty last one
}

// ParsePath makes an escaped path canonical. It resolves dot segments, merges
// slashes and decodes needless escapes. Other escapes stay as written, so %2f
// remains inside its segment. A path that servers would resolve in different
// ways is an error.
func ParsePath(raw string) (Path, error) {
	rest, ok := strings.CutPrefix(raw, "/")
	if !ok {
		return Path{}, errors.New("the path does not start with a slash")
	}
	var escaped, segments []string
	directory := false
	for part := range strings.SplitSeq(rest, "/") {
		segment, err := url.PathUnescape(part)
		if err != nil {
			return Path{}, errors.New("the path has a bad escape")
		}
		directory = segment == "" || segment == "." || segment == ".."
		switch {
		case segment == ".." && len(segments) > 0:
			escaped, segments = escaped[:len(escaped)-1], segments[:len(segments)-1]
		case directory:
		case strings.ContainsFunc(segment, unicode.IsControl):
			return Path{}, errors.New("the path has a control character")
		case slices.ContainsFunc(pieces(segment), func(p string) bool { return p == "." || p == ".." }):
			return Path{}, errors.New("the path hides a dot segment")
		default:
			escaped, segments = append(escaped, normalise(part)), append(segments, segment)
		}
	}
	if directory {
		escaped, segments = append(escaped, ""), append(segments, "")
	}
	return Path{"/" + strings.Join(escaped, "/"), segments}, nil
}

// String returns the path, escaped.
func (p Path) String() string { return p.escaped }

// normalise decodes the escapes of unreserved characters in a segment whose
// escapes are well formed, and escapes what may not appear in a path.
func normalise(part string) string {
	const unreserved = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~"
	var b strings.Builder
	for i := 0; i < len(part); i++ {
		switch c := part[i]; {
		case c == '%':
			text := part[i : i+3]
			if decoded, _ := url.PathUnescape(text); strings.Contains(unreserved, decoded) {
				text = decoded
			}
			b.WriteString(text)
			i += 2
		case strings.IndexByte(unreserved+"!$&'()*+,;=:@[]", c) >= 0:
			b.WriteByte(c)
		default:
			fmt.Fprintf(&b, "%%%02X", c)
		}
	}
	return b.String()
}

// pieces returns the segments that a lax server might see in one decoded
// segment: it may decode again, split at either slash, and drop ;parameters.
func pieces(segment string) []string {
	if again, err := url.PathUnescape(segment); err == nil {
		segment = again
	}
	all := strings.FieldsFunc(segment, func(r rune) bool { return r == '/' || r == '\\' })
	for i := range all {
		all[i] = trimParameters(all[i])
	}
	return all
}

func trimParameters(segment string) string {
	segment, _, _ = strings.Cut(segment, ";")
	return strings.TrimSpace(segment)
}

// lax returns segments as a server would see them that ignores case, empty
// segments and ;parameters and, if split is set, also splits them into pieces.
func lax(segments []string, split bool) []string {
	var all []string
	for _, segment := range segments {
		parts := []string{trimParameters(segment)}
		if split {
			parts = pieces(segment)
		}
		for _, part := range parts {
			if part != "" {
				// Upper case first: some servers take ſ for s and ı for i.
				all = append(all, strings.ToLower(strings.ToUpper(part)))
			}
		}
	}
	return all
}

func matchPath(pattern, segments []string) bool {
	if n := len(pattern) - 1; n >= 0 && pattern[n] == "**" {
		pattern, segments = pattern[:n], segments[:min(n, len(segments))]
	}
	return slices.EqualFunc(pattern, segments, matchSegment)
}

// matchSegment lets each * stand for any text, but a lone * not for nothing.
func matchSegment(pattern, segment string) bool {
	first, pattern, wild := strings.Cut(pattern, "*")
	if !wild || segment == "" {
		return !wild && first == segment
	}
	segment, ok := strings.CutPrefix(segment, first)
	for ok {
		var literal string
		if literal, pattern, wild = strings.Cut(pattern, "*"); !wild {
			return strings.HasSuffix(segment, literal)
		}
		_, segment, ok = strings.Cut(segment, literal)
	}
	return false
}
