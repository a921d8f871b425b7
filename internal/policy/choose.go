package policy

import (
	"cmp"
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/wire"
)

// Use is one secret that a call asks for. Empty fields take their defaults.
type Use struct {
	Item     item.Ref // with label and profile, and the id if it has one
	Field    string
	Env      string
	Delivery string
	Grant    string
	// AsMount means that an argument holds the file's path, and no variable need.
	AsMount bool
	// ByLabel means that the item came with its whole profile. Its variable is
	// then named by the operator's label rather than by the caller.
	ByLabel bool
}

// Usage is what decisions depend on beside the policy.
type Usage struct {
	Now  time.Time
	Uses func(*Grant) int // runs so far; asked only of grants with max_uses
}

// Lapsed says why g admits nothing any more, or returns nil.
func (g *Grant) Lapsed(u Usage) error {
	if g.Expired(u.Now) {
		return g.lapse("expired at " + wire.Timestamp(g.Expires))
	}
	if g.MaxUses > 0 && u.Uses(g) >= g.MaxUses {
		return g.UsedUp()
	}
	return nil
}

// Expired reports whether g's time is over.
func (g *Grant) Expired(now time.Time) bool { return !g.Expires.IsZero() && !now.Before(g.Expires) }

// UsedUp is the refusal for a run past g's max_uses.
func (g *Grant) UsedUp() error { return g.lapse("is used up") }

func (g *Grant) lapse(how string) error {
	return wire.Refuse(wire.PermissionExpired, "the grant %q %s", g.Name, how).WithGrant(g.Name).
		WithHint("trying again will not help; ask the operator to renew it")
}

// GrantsFor returns a's grants that cover the item, least exposing first.
func (a *Agent) GrantsFor(it item.Ref) []*Grant {
	grants := slices.Concat(
		a.byTarget[item.Ref{ID: it.ID}],
		a.byTarget[item.Ref{Profile: it.Profile, Label: it.Label}],
		a.byTarget[item.Ref{Profile: it.Profile}],
	)
	slices.SortFunc(grants, leastExposing)
	return grants
}

// NotGranted is the refusal for an item or profile that a may not use. It must
// not depend on whether there is such a thing.
func (a *Agent) NotGranted(what string) error {
	return wire.Refuse(wire.PermissionDenied, "no grant lets agent %q use that %s", a.Name, what).
		WithHint("list_grants and list_items show what you may use; for anything else, ask the operator")
}

// Choose returns the grant under which a may have use in call. For a mount,
// which is leased before any command is known, call is nil.
func (a *Agent) Choose(use Use, call *Call, usage Usage) (*Grant, error) {
	grants := a.GrantsFor(use.Item)
	if len(grants) == 0 {
		return nil, a.NotGranted("item")
	}
	if use.Grant != "" {
		i := slices.IndexFunc(grants, func(g *Grant) bool { return g.Name == use.Grant })
		if i < 0 {
			return nil, wire.Refuse(wire.PermissionDenied, "that grant does not cover %s", use.Item).
				WithHint("leave grant out, or name %q", grants[0].Name)
		}
		grants = grants[i : i+1]
	}
	var lapsed error
	var lapsedAt Level
	var refusal *wire.Error
	for _, g := range grants {
		if lapsed != nil && g.Level > lapsedAt {
			// Time or a counter running out must never widen what a call exposes.
			break
		}
		if err := g.admits(use, call); err != nil {
			// A grant that lists the command has the more useful objection.
			if refusal == nil || refusal.Code == wire.CommandDenied && err.Code != wire.CommandDenied {
				refusal = err.WithGrant(g.Name)
			}
		} else if err := g.Lapsed(usage); err == nil {
			return g, nil
		} else if lapsed == nil {
			lapsed, lapsedAt = err, g.Level
		}
	}
	if lapsed != nil {
		return nil, lapsed
	}
	if refusal.Code == wire.CommandDenied {
		refusal.Hint = allowedCommands(grants)
	}
	return nil, refusal
}

func (g *Grant) admits(use Use, call *Call) *wire.Error {
	deny := func(what string) *wire.Error {
		return wire.Refuse(wire.PermissionDenied, "the grant %q does not allow %s", g.Name, what)
	}
	if call != nil && len(g.Commands) > 0 && g.program(call.Argv) == "" {
		return wire.Refuse(wire.CommandDenied, "no grant for %s lists that command", use.Item)
	}
	if call != nil && call.Stdin && !g.Stdin {
		return deny("stdin").WithHint("leave stdin out")
	}
	if use.Delivery != "" && !slices.Contains(g.Delivery, use.Delivery) {
		return deny("delivery by "+use.Delivery).WithHint("use_secret with delivery %q is allowed", g.Delivery[0])
	}
	if use.Field != "" && use.Field != g.Field && (g.Field != "" || g.Level != Open) {
		return deny("choosing the field").WithHint("leave field out")
	}
	if fixed := cmp.Or(g.Env, DefaultEnv); use.Env != "" && use.Env != fixed && (g.Env != "" || g.Level == Pinned) {
		return deny("choosing the variable").WithHint("leave envVarName out; the variable is %s", fixed)
	}
	return nil
}

// program returns the path that g lists for argv, or "". That path is what runs,
// so however the caller spells the program, no search of PATH can change it.
func (g *Grant) program(argv []string) string {
	for _, c := range g.Commands {
		listed := g.Agent.unlinked(c.Words[0])
		if argv[0] != filepath.Base(listed) && g.Agent.unlinked(argv[0]) != listed {
			continue
		}
		if c.args.Match(argv[1:]) || c.args.Match(withoutProfiles(argv[1:])) {
			return listed
		}
	}
	return ""
}

// withoutProfiles lets a pattern write {{mount:key}} for the item ci/key.
func withoutProfiles(args []string) []string {
	bare := make([]string, len(args))
	for i, arg := range args {
		bare[i] = pattern.ReplaceMounts(arg, func(ref string) string { return pattern.Mount(ref[strings.Index(ref, "/")+1:]) })
	}
	return bare
}

// unlinked rewrites /bin/x to /usr/bin/x where the host links the one to the
// other. A link in the last place stays: many programs act on their name.
func (a *Agent) unlinked(path string) string {
	for from, to := range a.links {
		if rest, ok := strings.CutPrefix(path, from+"/"); ok {
			return to + "/" + rest
		}
	}
	return path
}

func allowedCommands(grants []*Grant) string {
	const most = 8
	var allowed []string
	for _, g := range grants {
		for _, c := range g.Commands {
			words, _ := json.Marshal(c.Words)
			text := string(words)
			for _, name := range slices.Sorted(maps.Keys(g.Params)) {
				if c.args.Uses(name) {
					text += " where {" + name + "} matches " + g.Params[name]
				}
			}
			allowed = append(allowed, text)
		}
	}
	if len(allowed) > most {
		allowed = append(allowed[:most], "and more in list_grants")
	}
	return "allowed: " + strings.Join(allowed, "; ")
}
