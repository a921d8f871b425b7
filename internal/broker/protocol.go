package broker

import (
	"errors"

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
