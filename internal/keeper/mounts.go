package keeper

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"strings"
	"time"
	"unicode"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// A mount is a lease on an item as a file. It holds no value: each run that
// lists it reads the item afresh.
type mount struct {
	id, agent string
	use       policy.Use
	hold      hold
	filename  string
	expires   time.Time
	row       audit.Row
	suspect   bool // the last sweep found it lapsed
}

func checkFilename(name string) error {
	if name == "." || name == ".." || len(name) > 255 || strings.ContainsFunc(name, func(r rune) bool { return r == '/' || unicode.IsControl(r) }) {
		return wire.Invalid("filename: want a plain name of at most 255 bytes, with no directory")
	}
	return nil
}

func (k *Keeper) mountSecret(c *call, args wire.MountSecret) (wire.Mount, error) {
	use := policy.Use{Field: args.Field, Delivery: policy.ByFile, Grant: args.Grant, AsMount: true}
	c.row = about(c.row, use)
	c.row.Purpose = audit.Clip(args.Purpose, recordedText)
	if args.ItemID == "" {
		return wire.Mount{}, wire.Invalid("itemId is required")
	} else if err := checkFilename(args.Filename); err != nil {
		return wire.Mount{}, err
	}
	f, err := k.find(c, args.ItemID)
	if err != nil {
		return wire.Mount{}, err
	}
	use.Item = f.Ref
	c.row = about(c.row, use)
	g, err := c.agent.Choose(use, nil, k.usage())
	if err != nil {
		return wire.Mount{}, err
	} else if k.locked.Load() {
		return wire.Mount{}, errLocked()
	} else if err := k.chore(c); err != nil {
		return wire.Mount{}, err
	}
	use.Grant = g.Name
	// A missing item or field should show now rather than in the run.
	fields, err := k.fetch(c, f)
	if err != nil {
		return wire.Mount{}, err
	}
	defer fields.Wipe()
	recorded := use
	recorded.Field = cmp.Or(use.Field, g.Field)
	if recorded.Field, err = pickField(recorded, g, fields); err != nil {
		return wire.Mount{}, err
	}
	id := make([]byte, 16)
	_, _ = rand.Read(id)
	m := &mount{
		id: hex.EncodeToString(id), agent: c.agent.Name, use: use, hold: newHold(g, f),
		filename: args.Filename, expires: time.Now().Add(mountLife), row: about(c.row, recorded),
	}
	m.row.Meta.MountID, m.row.Meta.Level = m.id, g.Level.String()
	if err := k.addMount(m); err != nil {
		return wire.Mount{}, err
	}
	if err := k.record(m.row); err != nil {
		k.removeMount(m)
		return wire.Mount{}, err
	}
	return wire.Mount{MountID: m.id, Permissions: "0600", ExpiresIn: "5 minutes"}, nil
}

func (k *Keeper) addMount(m *mount) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	count := 0
	for _, other := range k.mounts {
		if other.agent == m.agent {
			count++
		}
	}
	if count >= maxMounts {
		return wire.Refuse(wire.RateLimited, "past the limit of %d mounts", maxMounts).WithHint("call release_mount on those that you are done with")
	}
	k.mounts[m.id] = m
	k.wakeSweeper()
	return nil
}

func errNoMount() error {
	return wire.Refuse(wire.MountNotFound, "this agent has no such mount").
		WithHint("it may have been released, withdrawn or expired; mount_secret makes a new one")
}

func (k *Keeper) ownMount(c *call, id string) (*mount, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if m := k.mounts[id]; m != nil && m.agent == c.agent.Name && time.Now().Before(m.expires) {
		return m, nil
	}
	return nil, errNoMount()
}

// findMount returns a mount that a run may use, without waiting for the sweeper.
func (k *Keeper) findMount(c *call, id string) (*mount, error) {
	m, err := k.ownMount(c, id)
	if err == nil && k.newReview().lapsed([]hold{m.hold}) != "" {
		err = errNoMount()
	}
	return m, err
}

func (k *Keeper) releaseMount(c *call, args wire.ReleaseMount) (wire.Released, error) {
	c.row.Event = "mount.release"
	if args.MountID == "" {
		return wire.Released{}, wire.Invalid("mountId is required")
	}
	m, err := k.ownMount(c, args.MountID)
	if err != nil {
		return wire.Released{}, err
	}
	k.endMount(m, c.row.Surface, c.row.Event, audit.Allowed)
	return wire.Released{Released: true, MountID: m.id}, nil
}

func (k *Keeper) endMount(m *mount, surface, event, result string) {
	if k.removeMount(m) {
		row := m.row
		row.Surface, row.Event, row.Result = surface, event, result
		k.note(row)
	}
}

// removeMount ends a lease and unlinks its file in every run. It reports
// whether the lease was still there.
func (k *Keeper) removeMount(m *mount) bool {
	k.mu.Lock()
	_, present := k.mounts[m.id]
	delete(k.mounts, m.id)
	var users []*run
	for _, r := range k.runs {
		if present && r.mounts[m] != "" {
			users = append(users, r)
		}
	}
	k.mu.Unlock()
	for _, r := range users {
		// Never on the sweeper's time: an agent can hold up the start of its
		// command, with a lease on the program for one.
		go func() {
			if <-r.started; r.sandbox.Unlink(r.mounts[m]) != nil {
				r.stop(wire.Revoked)
			}
		}()
	}
	return present
}
