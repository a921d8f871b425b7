// Package dotenv reads .env files. Unlike the usual libraries it expands no $
// and never quotes its input in an error.
package dotenv

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"abadge-sandbox/internal/secret"
)

// MaxSize is the largest file, in bytes.
const MaxSize = 16 << 20

// An Entry is one NAME=value.
type Entry struct {
	Name  string
	Value secret.Value
	Line  int
}

// Parse reads every entry of the file called name.
func Parse(name string, data []byte) ([]Entry, error) {
	switch {
	case len(data) > MaxSize:
		return nil, fmt.Errorf("%s: larger than the limit of 16 MiB", name)
	case bytes.IndexByte(data, 0) >= 0:
		return nil, fmt.Errorf("%s: holds NUL bytes, as UTF-16 does; save it as UTF-8", name)
	}
	rest := strings.ReplaceAll(strings.TrimPrefix(string(data), "\ufeff"), "\r\n", "\n")
	var entries []Entry
	seen := map[string]int{}
	for line := 1; rest != ""; {
		e, after, err := parseEntry(rest)
		if first := seen[e.Name]; err == nil && first != 0 {
			err = fmt.Errorf("repeats the name on line %d", first)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", name, line, err)
		}
		if e.Name != "" {
			e.Line, seen[e.Name] = line, line
			entries = append(entries, e)
		}
		line += strings.Count(rest[:len(rest)-len(after)], "\n")
		rest = after
	}
	return entries, nil
}

const blank = " \t"

// parseEntry reads one entry, or one line without any, from the start of text.
func parseEntry(text string) (e Entry, rest string, err error) {
	line, rest, _ := strings.Cut(text, "\n")
	if strings.Contains(strings.TrimSuffix(line, "\r"), "\r") {
		return e, "", errors.New("has a bare carriage return; save it with LF or CRLF line ends")
	}
	if s := strings.TrimSpace(line); s == "" || s[0] == '#' {
		return e, rest, nil
	}
	left, value, ok := strings.Cut(line, "=")
	words := strings.Fields(left)
	if len(words) == 2 && words[0] == "export" {
		words = words[1:]
	}
	if !ok || len(words) != 1 || strings.ContainsFunc(words[0], notInName) {
		return e, "", errors.New("want NAME=value")
	}
	if trimmed := strings.TrimLeft(value, blank); trimmed != "" && strings.IndexByte("\"'`", trimmed[0]) >= 0 {
		if value, rest, err = unquote(text[len(line)-len(trimmed):]); err != nil {
			return e, "", err
		}
	} else {
		// Only a # after a blank starts a comment: passwords hold the others.
		value, _, _ = strings.Cut(value, " #")
		value, _, _ = strings.Cut(value, "\t#")
		value = strings.Trim(value, blank+"\r")
	}
	if len(value) > secret.MaxSize {
		return e, "", secret.ErrTooLarge
	}
	return Entry{Name: words[0], Value: secret.New([]byte(value))}, rest, nil
}

func notInName(r rune) bool {
	return (r < 'A' || r > 'Z') && (r < 'a' || r > 'z') && (r < '0' || r > '9') && !strings.ContainsRune("_.-", r)
}

// unquote reads the quoted value that text starts with, which may span lines.
func unquote(text string) (value, rest string, err error) {
	const escapes, meanings = `nrt"\$`, "\n\r\t\"\\$"
	quote := text[0]
	var b strings.Builder
	for i := 1; i < len(text); i++ {
		c := text[i]
		if c == quote {
			tail, rest, _ := strings.Cut(text[i+1:], "\n")
			if tail = strings.TrimSpace(tail); tail != "" && tail[0] != '#' {
				return "", "", errors.New("has text after the closing quote")
			}
			return b.String(), rest, nil
		}
		if quote == '"' && c == '\\' && i+1 < len(text) {
			if k := strings.IndexByte(escapes, text[i+1]); k >= 0 {
				c = meanings[k]
				i++
			}
		}
		b.WriteByte(c)
	}
	return "", "", errors.New("has a quote that is never closed")
}
