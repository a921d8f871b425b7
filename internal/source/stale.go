package source

import (
	"bytes"
	"sync"
	"time"

	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

// The stale rule: how far the last good value may stand in during an outage.
const (
	maxStaleUses = 3
	maxStaleAge  = 5 * time.Minute
)

// lastGood holds the last value read from each location, in memory only.
type lastGood struct {
	now func() time.Time

	mu      sync.Mutex
	entries map[upstream.Location]*entry
	cleared time.Time // when forgetAll last ran
}

type entry struct {
	fields  secret.Fields // nil once nothing may stand in
	version Version
	terms   string
	at      time.Time // when it was asked for, or refused
	uses    int
	expiry  *time.Timer
}

func (e *entry) wipe() {
	e.fields.Wipe()
	e.fields = nil
	if e.expiry != nil {
		e.expiry.Stop()
	}
}

// entry returns the record of a location. The caller holds mu.
func (l *lastGood) entry(at upstream.Location) *entry {
	if l.entries[at] == nil {
		l.entries[at] = &entry{}
	}
	return l.entries[at]
}

func (l *lastGood) keep(at upstream.Location, asked time.Time, terms string, s Secret) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// A slow answer must not bring back what a later one replaced or refused.
	if asked.Before(l.entry(at).at) || asked.Before(l.cleared) {
		return
	}
	l.entry(at).wipe()
	e := &entry{fields: clone(s.Fields), version: s.Version, terms: terms, at: asked}
	e.expiry = time.AfterFunc(maxStaleAge, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		e.wipe()
	})
	l.entries[at] = e
}

func (l *lastGood) standIn(at upstream.Location, terms string) (Secret, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e, now := l.entry(at), l.now()
	// The monotonic clock stops during suspend, and the wall clock can be set back.
	age := max(now.Sub(e.at), now.Round(0).Sub(e.at))
	if e.fields == nil || e.terms != terms || age > maxStaleAge {
		e.wipe()
		return Secret{}, false
	}
	s := Secret{Fields: clone(e.fields), Version: e.version, Stale: true}
	if e.uses++; e.uses == maxStaleUses {
		e.wipe()
	}
	return s, true
}

// observe records a version seen in a listing, if any, and returns the latest.
// A value that is known to have been replaced no longer stands in.
func (l *lastGood) observe(at upstream.Location, seen Version) Version {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.entry(at)
	if seen.Number != 0 && seen.Number != e.version.Number {
		e.wipe()
		e.version = seen
	}
	return e.version
}

func (l *lastGood) forget(at upstream.Location) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.entry(at)
	e.wipe()
	e.at = l.now()
}

func (l *lastGood) forgetAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cleared = l.now()
	for _, e := range l.entries {
		e.wipe()
	}
}

func clone(fields secret.Fields) secret.Fields {
	c := make(secret.Fields, len(fields))
	for name, v := range fields {
		c[name] = secret.New(bytes.Clone(v.Reveal()))
	}
	return c
}
