package keeper

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

const (
	// sweepEvery is short enough for two sweeps to fit well within a second.
	sweepEvery = 200 * time.Millisecond
	// invalidGrace is how long runs outlast a policy that became invalid.
	invalidGrace = 5 * time.Second
)

// How long a mount lasts, and a run's output. A test shortens them.
var mountLife, outputLife = 5 * time.Minute, 5 * time.Minute

// A hold is one grant and one item, as they were when something was admitted
// on the strength of them.
type hold struct {
	grant, fingerprint string
	uid                int
	item               found
}

func newHold(g *policy.Grant, f found) hold { return hold{g.Name, g.Fingerprint, g.Agent.UID, f} }

// A review checks holds against one moment's policy and store.
type review struct {
	k      *Keeper
	policy *policy.Policy
	now    time.Time
	void   bool            // nothing holds
	stored map[string]bool // by item id
}

func (k *Keeper) newReview() *review {
	// While the policy is invalid, the last valid one goes on for a while.
	p, _ := k.livePolicy()
	return &review{k, p, time.Now(), k.locked.Load() || k.policy.invalidFor() >= invalidGrace, map[string]bool{}}
}

// lapsed returns audit.Revoked or audit.Expired, or "" if all of holds stand.
func (v *review) lapsed(holds []hold) string {
	for _, h := range holds {
		g := v.policy.Grants[h.grant]
		switch {
		case v.void || g == nil || g.Fingerprint != h.fingerprint || g.Agent.UID != h.uid || !v.exists(h.item):
			return audit.Revoked
		case g.Expired(v.now):
			return audit.Expired
		}
	}
	return ""
}

func (v *review) exists(f found) bool {
	if f.definition != nil {
		now := v.policy.Items[f.ID]
		return now != nil && now.Fingerprint == f.definition.Fingerprint
	}
	if _, known := v.stored[f.ID]; !known {
		_, err := v.k.store.Find(item.Ref{ID: f.ID})
		if v.stored[f.ID] = err == nil; err != nil && !errors.Is(err, store.ErrNotFound) {
			v.k.log.Error("cannot look up an item", "error", err)
		}
	}
	return v.stored[f.ID]
}

func (k *Keeper) wakeSweeper() {
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

// sweeper ends what has lapsed. It sleeps while there is nothing to look after.
func (k *Keeper) sweeper() {
	for more := false; ; more = k.sweep() {
		if !more {
			select {
			case <-k.wake:
			case <-k.ctx.Done():
				return
			}
		}
		select {
		case <-time.After(sweepEvery):
		case <-k.ctx.Done():
			return
		}
	}
}

// sweep reports whether anything is left. It ends only what two sweeps in a row
// find lapsed, because for a moment in mid-save a policy file is empty, and valid.
func (k *Keeper) sweep() bool {
	// The list comes first, so that nothing in it is newer than the review.
	runs, mounts := k.held()
	v := k.newReview()
	for _, r := range runs {
		lapsed := v.lapsed(r.holds) != ""
		if lapsed && r.suspect {
			k.revoke(r)
		} else if r.isDone() && v.now.Sub(r.ended) > outputLife {
			k.forget(r)
		}
		r.suspect = lapsed
	}
	for _, m := range mounts {
		why := v.lapsed([]hold{m.hold})
		if !v.now.Before(m.expires) || why != "" && m.suspect {
			k.lapseMount(m, cmp.Or(why, audit.Expired))
		}
		m.suspect = why != ""
	}
	vault, plugins := k.sweepVault(v.policy), k.sweepPlugins()
	return len(runs)+len(mounts) > 0 || vault || plugins
}

func (k *Keeper) held() ([]*run, []*mount) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Collect(maps.Values(k.runs)), slices.Collect(maps.Values(k.mounts))
}

// revoke kills r if it still runs, and drops its output.
func (k *Keeper) revoke(r *run) {
	r.stop(wire.Revoked)
	if r.output.drop(); r.isDone() {
		k.forget(r)
	}
}

func (k *Keeper) lapseMount(m *mount, why string) {
	event := "mount.revoke"
	if why == audit.Expired {
		event = "mount.expire"
	}
	k.endMount(m, audit.Daemon, event, why)
}
