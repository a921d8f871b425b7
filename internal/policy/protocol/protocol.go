// Package protocol checks a grant's ssh, aws and postgres tables, and holds the
// rules that the brokers enforce. It does no I/O, so the policy needs no broker.
// An error from Compile starts with the key at fault.
package protocol

import (
	"errors"
	"strings"

	"abadge-sandbox/internal/egress/rule"
)

// ParseDest returns the canonical host:port of one exact host, written with or
// without its port. The result is safe to write into a client's settings.
func ParseDest(text, defaultPort string) (string, error) {
	if !strings.Contains(text, ":") {
		text += ":" + defaultPort
	}
	dest, err := rule.ParseDest(text)
	if dest.Wild() {
		return "", errors.New("want one exact host")
	}
	return dest.String(), err
}

// Only reports whether s is not empty and holds only ASCII letters, digits and
// the characters in also.
func Only(s, also string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune(also, r)
	})
}
