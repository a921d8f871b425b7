package rule

import (
	"fmt"
	"slices"
)

// A Grant is one grant's part in a run.
type Grant struct {
	Name string
	*Keys
}

// A Set is the grants of one run. Every one of them must allow each connection
// and request, so that no value gets to where only another grant may go.
type Set struct {
	Grants []Grant
	// Separate lets the run reach what any one grant allows. That is safe only
	// if no value is in the sandbox and every grant shows its output anyway.
	Separate bool
}

// Reach is how a destination is served.
type Reach int

// The ways to serve a destination.
const (
	Closed Reach = iota
	Opaque       // TCP, passed on unread
	Plain        // HTTP, judged request by request
	Secure       // HTTPS, likewise
)

// A Verdict is the decision on one request. Grants are indexes into the Set.
type Verdict struct {
	Refused string // why; empty if the request may go
	Allowed []int  // the grants that allow it
	Keyed   []int  // those of them whose credentials may go with it
}

func covering(rules []Rule, d Dest) *Rule {
	if i := slices.IndexFunc(rules, func(r Rule) bool { return r.dest.Covers(d) }); i >= 0 {
		return &rules[i]
	}
	return nil
}

// rulesFor returns the one list that governs d: http if it names d, else public.
func (k *Keys) rulesFor(d Dest) (rules []Rule, keyed bool) {
	if covering(k.HTTP, d) != nil {
		return k.HTTP, true
	}
	return k.Public, false
}

// Reach returns how this grant alone would serve d.
func (k *Keys) Reach(d Dest) Reach {
	rules, _ := k.rulesFor(d)
	switch r := covering(rules, d); {
	case r != nil && r.tls:
		return Secure
	case r != nil:
		return Plain
	case slices.ContainsFunc(k.Connect, func(c Dest) bool { return c.Covers(d) }):
		return Opaque
	}
	return Closed
}

// Dests returns the destinations that k allows, perhaps with repeats.
func (k *Keys) Dests() []Dest {
	all := slices.Clone(k.Connect)
	for _, r := range slices.Concat(k.HTTP, k.Public) {
		all = append(all, r.dest)
	}
	return all
}

func (g Grant) decide(req Request) (keyed bool, refused string) {
	for _, r := range g.Deny {
		if r.denies(req) {
			return false, fmt.Sprintf("grant %q denies it by the rule %q", g.Name, r)
		}
	}
	rules, keyed := g.rulesFor(req.Dest)
	if slices.ContainsFunc(rules, func(r Rule) bool { return r.allows(req) }) {
		return keyed, ""
	}
	if g.Reach(req.Dest) == Opaque {
		return false, ""
	}
	var near []Rule
	for _, r := range rules {
		if r.dest.Covers(req.Dest) {
			near = append(near, r)
		}
	}
	return false, fmt.Sprintf("it matches no rule of grant %q, whose rules for this host are %q", g.Name, near)
}

// Reach returns how the run's connections to d are served.
func (s Set) Reach(d Dest) Reach {
	reach := Closed
	for _, g := range s.Grants {
		own := g.Reach(d)
		if own == Closed && !s.Separate {
			return Closed
		}
		reach = max(reach, own)
	}
	return reach
}

// Dests returns the destinations, some of them wildcards, that the run reaches.
func (s Set) Dests() []Dest {
	var all []Dest
	for _, g := range s.Grants {
		for _, d := range g.Dests() {
			if s.Reach(d) != Closed && !slices.Contains(all, d) {
				all = append(all, d)
			}
		}
	}
	return all
}

// Exact reports whether d is named outright, and not just by a wildcard.
func (s Set) Exact(d Dest) bool {
	names := func(g Grant) bool { return slices.Contains(g.Dests(), d) }
	if s.Separate {
		return slices.ContainsFunc(s.Grants, names)
	}
	return !slices.ContainsFunc(s.Grants, func(g Grant) bool { return !names(g) })
}

// Decide judges one request.
func (s Set) Decide(req Request) Verdict {
	// TRACE echoes the request, CONNECT makes a tunnel, and many servers take
	// "delete" for the DELETE that a rule denies.
	if slices.Contains([]string{"TRACE", "TRACK", "CONNECT"}, req.Method) || !isMethod(req.Method) {
		return Verdict{Refused: "this method is never allowed"}
	}
	var v Verdict
	reason := "no grant names this host"
	for i, g := range s.Grants {
		switch keyed, refused := g.decide(req); {
		case refused != "" && !s.Separate:
			return Verdict{Refused: refused}
		case refused == "":
			v.Allowed = append(v.Allowed, i)
			if keyed {
				v.Keyed = append(v.Keyed, i)
			}
		case g.Reach(req.Dest) != Closed:
			reason = refused
		}
	}
	if len(v.Allowed) == 0 {
		v.Refused = reason
	}
	return v
}

// A Refusal is an error that is a decision, and not a fault of the network. Its
// text is fit to show to the command.
type Refusal string

func (r Refusal) Error() string { return string(r) }
