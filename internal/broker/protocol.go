package broker

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/secret"
)

// Prefix starts every message that a broker gives to a client in the sandbox.
const Prefix = "abadge-sandbox: "

// minMasked is the length of the shortest password that is masked. A shorter
// one could be found by asking the server to repeat a list of guesses, and may
// be an ordinary word whose masking would damage a dump or a copied file.
const minMasked = 12

var errAudit = errors.New("the audit log cannot be written")

// Allow records that e is about to happen. On an error it must not.
func (h Host) Allow(e Event) error {
	if h.Audit(e) != nil {
		return errAudit
	}
	return nil
}

// Refuse records why e did not happen, and returns the message for the client.
func (h Host) Refuse(e Event, why error) string {
	e.Refused = why.Error()
	_ = h.Audit(e) // The refusal stands either way.
	return Prefix + e.Refused
}

// Masker returns a masker of the named fields, to be wiped after use.
func (h Host) Masker(fields ...string) *mask.Masker {
	var values []secret.Value
	for _, name := range fields {
		if v := h.Fields[name]; len(v.Reveal()) >= minMasked {
			values = append(values, v)
		}
	}
	return mask.New(values...)
}

// ParseDest returns the canonical host:port of one exact host, written with or
// without its port. The result is safe to write into a client's settings.
func ParseDest(text, defaultPort string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), defaultPort
	}
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		host = addr.String()
	} else if !Only(host, "-._") || host[0] == '-' || host[0] == '.' {
		return "", errors.New("want one exact host name or address")
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 {
		return "", errors.New("want a port from 1 to 65535")
	}
	return net.JoinHostPort(host, strconv.FormatUint(n, 10)), nil
}

// Only reports whether s is not empty and holds only ASCII letters, digits and
// the characters in also.
func Only(s, also string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune(also, r)
	})
}
