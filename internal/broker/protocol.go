package broker

import (
	"errors"
	"strings"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/secret"
)

// Prefix starts every message that a broker gives to a client in the sandbox.
const Prefix = "abadge-sandbox: "

// CABundle is where a sandbox finds the CA of Host.Certificate.
const CABundle = "/etc/ssl/certs/ca-certificates.crt"

// MinMasked is the length of the shortest password that is masked. A shorter
// one could be found by asking the server to repeat a list of guesses, and may
// be an ordinary word whose masking would damage a dump or a copied file.
const MinMasked = 12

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
		if v := h.Fields[name].TrimLine(); len(v.Reveal()) >= MinMasked {
			values = append(values, v)
		}
	}
	return mask.New(values...)
}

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
