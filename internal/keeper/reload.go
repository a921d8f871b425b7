package keeper

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/safetext"
)

// retryInvalid is how often an invalid policy is read again with no change to
// its files, since the cure may lie elsewhere: an account, a mode.
const retryInvalid = 500 * time.Millisecond

type livePolicy struct {
	mu           sync.Mutex
	watch        *policyfs.Watch
	valid        *policy.Policy // the last that was
	digest       string
	err          error
	invalidSince time.Time
	read         time.Time
}

// livePolicy returns the policy as last saved. If that is invalid it returns
// why, and the last valid one.
func (k *Keeper) livePolicy() (*policy.Policy, error) {
	l := &k.policy
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.watch == nil || l.watch.Changed() || l.err != nil && time.Since(l.read) > retryInvalid {
		k.reload(l)
	}
	return l.valid, l.err
}

// invalidFor returns how long the policy has been invalid, or zero.
func (l *livePolicy) invalidFor() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		return 0
	}
	return time.Since(l.invalidSince)
}

func (k *Keeper) reload(l *livePolicy) {
	snapshot, watch, err := k.launcher.LoadPolicy()
	if watch == nil && err == nil && (l.watch != nil || l.valid == nil) {
		k.log.Warn("cannot watch the policy, so it is read at every call; raise the sysctls fs.inotify.max_user_*")
	}
	if l.watch != nil {
		// Closing an inotify instance takes the kernel many milliseconds.
		go l.watch.Close()
	}
	if l.watch, l.read = watch, time.Now(); watch != nil {
		go func() {
			watch.Wait()
			k.wakeSweeper()
		}()
	}
	next, digest := l.valid, l.digest
	if err == nil {
		if digest = digestOf(snapshot); digest != l.digest {
			next, err = snapshot.Compile(k.setup.Caller)
		}
	}
	was := l.err
	if l.err = err; err != nil {
		if was == nil {
			l.invalidSince = l.read
		}
		if l.valid != nil && (was == nil || was.Error() != err.Error()) && k.ctx.Err() == nil {
			k.log.Error("the policy is invalid; refusing every call", "problems", safetext.Line(err.Error()))
			k.note(audit.Row{Event: "policy.invalid", Result: audit.Denied, Detail: err.Error()})
		}
		return
	}
	if l.valid == nil {
		k.note(audit.Row{Event: "daemon.start", Detail: fmt.Sprintf("policy %s with %d grants", digest, len(next.Grants))})
	} else if digest != l.digest || was != nil {
		k.note(audit.Row{Event: "policy.change", Detail: "policy " + digest + changes(l.valid, next)})
	}
	l.valid, l.digest = next, digest
}

func digestOf(s *policyfs.Snapshot) string {
	h := sha256.New()
	for _, f := range s.Files {
		fmt.Fprintf(h, "%q %d\n", f.Path, len(f.Data))
		h.Write(f.Data)
	}
	fmt.Fprint(h, s.Host)
	return fmt.Sprintf("%.16x", h.Sum(nil))
}

// changes lists the grants, plugins and items that were added, removed or changed.
func changes(before, after *policy.Policy) string {
	var list strings.Builder
	was, is := tables(before), tables(after)
	all := maps.Clone(was)
	maps.Copy(all, is)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch {
		case was[name] == "":
			list.WriteString("; added " + name)
		case is[name] == "":
			list.WriteString("; removed " + name)
		case was[name] != is[name]:
			list.WriteString("; changed " + name)
		}
	}
	return list.String()
}

// tables sums up each table that bears on a call, by its name in the log.
func tables(p *policy.Policy) map[string]string {
	sums := map[string]string{}
	for name, g := range p.Grants {
		sums[name] = fmt.Sprintln(g.Fingerprint, g.Expires.UTC(), g.MaxUses, g.Rate)
	}
	for name, plugin := range p.Plugins {
		sums["plugin "+name] = fmt.Sprintln(plugin.Fingerprint, plugin.Enabled, plugin.Rate, plugin.Timeout)
	}
	for _, it := range p.Items {
		sums["item "+it.String()] = it.Fingerprint
	}
	return sums
}
