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

// changes lists the grants that were added, removed or changed.
func changes(before, after *policy.Policy) string {
	var list strings.Builder
	all := maps.Clone(before.Grants)
	maps.Copy(all, after.Grants)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch was, is := before.Grants[name], after.Grants[name]; {
		case was == nil:
			list.WriteString("; added " + name)
		case is == nil:
			list.WriteString("; removed " + name)
		case was.Fingerprint != is.Fingerprint || !was.Expires.Equal(is.Expires) || was.MaxUses != is.MaxUses || was.Rate != is.Rate:
			list.WriteString("; changed " + name)
		}
	}
	return list.String()
}
