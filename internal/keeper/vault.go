package keeper

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/source"
	"abadge-sandbox/internal/wire"
)

// What list_items may ask of Vault. Past either it shows the last versions seen.
const (
	describeTimeout = time.Second
	describeAtOnce  = 8
)

// liveVault is the reader for the policy's [vault] table.
type liveVault struct {
	mu          sync.Mutex
	reader      *source.Vault // nil if there is no table
	fingerprint string
	listings    *rate.Limiter
	suspect     bool // the last sweep found the table changed
}

// vaultReader returns the policy as it is now, and the reader for it, if any.
// Only the sweeper acts on a missing table: the file may be in mid-save, and a
// log-in may not be repeatable.
func (k *Keeper) vaultReader() (*policy.Policy, *source.Vault, *rate.Limiter) {
	v := &k.vault
	v.mu.Lock()
	defer v.mu.Unlock()
	p, _ := k.livePolicy()
	if p.Vault == nil {
		return p, nil, nil
	}
	if v.fingerprint != p.Vault.Fingerprint {
		v.close()
		v.reader = source.Open(p.Vault.VaultSettings, source.Host{Credential: k.vaultCredential(p.Vault), Transport: k.transport(p.Vault.CA)})
		v.fingerprint, v.listings = p.Vault.Fingerprint, rate.NewLimiter(1, 60)
	}
	return p, v.reader, v.listings
}

func (k *Keeper) vaultCredential(table *policy.Vault) func() ([]byte, error) {
	warn := rate.Sometimes{Interval: time.Minute}
	return func() ([]byte, error) {
		if table.Credential == "" {
			return []byte(os.Getenv(table.JWT.Env)), nil
		}
		value, err := k.readSource(table.Credential)
		// The launcher opens what the policy names now, which may be meant for another address.
		if now, _ := k.livePolicy(); vaultFingerprint(now) != table.Fingerprint {
			return nil, errChanged()
		} else if err != nil {
			warn.Do(func() { k.log.Warn("cannot read the credential for Vault", "error", err) })
		}
		return value.Reveal(), err
	}
}

func vaultFingerprint(p *policy.Policy) string {
	if p.Vault == nil {
		return ""
	}
	return p.Vault.Fingerprint
}

// close ends the reader. The caller holds mu.
func (v *liveVault) close() {
	if v.reader != nil {
		v.reader.Close()
	}
	v.reader, v.fingerprint = nil, ""
}

// use calls f with the reader, if one is open.
func (v *liveVault) use(f func(*source.Vault)) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.reader != nil {
		f(v.reader)
	}
}

// sweepVault logs in under a new table without waiting for a call, and reports
// whether it must look again.
func (k *Keeper) sweepVault(p *policy.Policy) bool {
	v := &k.vault
	v.mu.Lock()
	changed := v.fingerprint != vaultFingerprint(p)
	twice := changed && v.suspect
	if v.suspect = changed; twice && p.Vault == nil {
		v.close()
	}
	v.mu.Unlock()
	if twice {
		k.vaultReader()
	}
	return changed
}

// fetchVault reads an item for a call. A stale value is on record before it is used.
func (k *Keeper) fetchVault(c *call, it *policy.Item) (secret.Fields, error) {
	p, reader, _ := k.vaultReader()
	if now := p.Items[it.ID]; now == nil || now.Fingerprint != it.Fingerprint {
		return nil, errChanged()
	}
	s, err := reader.Read(c.ctx, *it.Vault, p.Terms(*it.Vault))
	if k.locked.Load() {
		reader.Forget() // the reading may have overtaken a lock
	}
	switch {
	case errors.Is(err, context.Canceled):
		return nil, err
	case errors.Is(err, source.ErrNotFound):
		return nil, wire.Refuse(wire.ItemNotFound, "%s: %v", it.Ref, err).WithHint("ask the operator to check the item's mount and path")
	case errors.Is(err, source.ErrForbidden):
		return nil, wire.Refuse(wire.PermissionDenied, "%s: %v", it.Ref, err).
			WithHint("ask the operator to check that the daemon's token is alive, and that its policy in Vault covers the path")
	case err != nil:
		return nil, wire.Refuse(wire.SourceUnavailable, "%s: %v", it.Ref, err).WithHint("nothing ran; call again later, or tell the operator")
	case !s.Stale:
		return s.Fields, nil
	}
	err = k.record(audit.Row{
		Agent: c.row.Agent, Surface: c.row.Surface, Event: "item.stale",
		ItemID: it.ID, Item: it.String(), Profile: item.ProfileID(it.Profile),
		Meta: wire.EntryMeta{Reason: "the last good value was used, since Vault could not be read"},
	})
	if err != nil {
		s.Fields.Wipe()
		return nil, err
	}
	return s.Fields, nil
}

// withVersions gives the items from Vault their versions, as far as it answers
// in time, and drops those that it says are gone. An unknown version is 0.
func (k *Keeper) withVersions(c *call, items []found) []found {
	inVault := func(f found) bool { return f.definition != nil && f.definition.Vault != nil }
	if !slices.ContainsFunc(items, inVault) {
		return items
	}
	_, reader, listings := k.vaultReader()
	ctx, cancel := context.WithTimeout(c.ctx, describeTimeout)
	defer cancel()
	if reader == nil {
		return items
	} else if k.locked.Load() || !listings.Allow() {
		cancel()
	}
	var asking sync.WaitGroup
	turns := make(chan struct{}, describeAtOnce)
	for i := range items {
		if f := &items[i]; inVault(*f) {
			turns <- struct{}{}
			asking.Go(func() {
				version, err := reader.Describe(ctx, *f.definition.Vault)
				if f.Version, f.exists = version.Number, !errors.Is(err, source.ErrNotFound); version.Number != 0 {
					f.Created, f.Updated = version.Created, version.Created
				}
				<-turns
			})
		}
	}
	asking.Wait()
	return slices.DeleteFunc(items, func(f found) bool { return !f.exists })
}

// vaultTrouble returns a line on Vault if its last request failed.
func (k *Keeper) vaultTrouble() (lines []string) {
	k.vault.use(func(reader *source.Vault) {
		if err := reader.Trouble(); err != nil {
			lines = []string{"vault, at the last try: " + err.Error()}
		}
	})
	return lines
}
