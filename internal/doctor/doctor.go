// Package doctor checks what the daemon cannot enforce: that the host gives an
// agent no other way to the secrets. It only reads. What it cannot see, it
// reports as not checked, never as sound.
package doctor

import (
	"fmt"
	"slices"
)

// A Status says how much a finding matters.
type Status string

const (
	// OK is a check that passed.
	OK Status = "ok"
	// Warn is a weakness that may be intended, or a check that could not be made.
	Warn Status = "warn"
	// Fail is a broken promise.
	Fail Status = "fail"
)

// A Finding is one line of the checklist. Unless it is OK, it has a cure.
type Finding struct {
	Check   string `json:"check"`
	Subject string `json:"subject,omitempty"`
	Status  Status `json:"status"`
	Detail  string `json:"detail"`
	Cure    string `json:"cure,omitempty"`
}

// Failed reports whether any finding is a failure.
func Failed(findings []Finding) bool {
	return slices.ContainsFunc(findings, func(f Finding) bool { return f.Status == Fail })
}

// A check collects the findings about one subject.
type check struct {
	name, subject string
	findings      []Finding
}

func (c *check) add(status Status, cure, format string, args ...any) {
	c.findings = append(c.findings, Finding{c.name, c.subject, status, fmt.Sprintf(format, args...), cure})
}

// orOK returns the findings, or one that says why there are none.
func (c *check) orOK(format string, args ...any) []Finding {
	if len(c.findings) == 0 {
		c.add(OK, "", format, args...)
	}
	return c.findings
}

const cureRunAsRoot = "run 'sudo abadge-sandbox doctor'"
