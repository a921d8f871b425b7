package keeper

import (
	"fmt"
	"os"
	"runtime"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/source"
	"abadge-sandbox/internal/version"
	"abadge-sandbox/internal/wire"
)

// SingleUserWarning says what single-user mode is worth.
const SingleUserWarning = "single-user mode: the agent shares the daemon's account, so the levels hold only if it has no shell or file access of its own"

func (k *Keeper) unlockAtStart() error {
	status, err := k.store.Status()
	if k.locked.Store(true); err != nil || status.Passphrase || status.KeepLocked {
		return err
	}
	key, err := k.store.FileKey()
	if err != nil {
		return err
	}
	defer key.Wipe()
	if err := k.store.Unlock(key); err != nil {
		return fmt.Errorf("the key file: %w", err)
	}
	k.locked.Store(false)
	return nil
}

func errNoStore() error { return wire.Invalid("a private daemon has no store") }

func (k *Keeper) lock(c *call, _ wire.None) (wire.Status, error) {
	if k.store == nil {
		return wire.Status{}, errNoStore()
	}
	// Locking must work on a full disk too, so it is done before it is written down.
	k.locked.Store(true)
	k.store.Lock()
	k.vault.use((*source.Vault).Forget)
	k.closePlugins()
	runs, mounts := k.held()
	for _, r := range runs {
		k.revoke(r)
	}
	for _, m := range mounts {
		k.lapseMount(m, audit.Revoked)
	}
	for _, r := range runs {
		<-r.done
	}
	k.note(audit.Row{Event: "store.lock", Detail: fmt.Sprintf("by uid %d", c.uid)})
	if err := k.store.KeepLocked(true); err != nil {
		return wire.Status{}, wire.Fault("locked, but a restart would undo that: " + err.Error())
	}
	return k.status(c), nil
}

func (k *Keeper) unlock(c *call, args wire.Unlock) (wire.Status, error) {
	key := secret.New(args.Key)
	defer key.Wipe()
	if k.store == nil {
		return wire.Status{}, errNoStore()
	}
	if err := k.store.Unlock(key); err != nil {
		return wire.Status{}, wire.Invalid("%v", err)
	}
	err := k.record(audit.Row{Event: "store.unlock", Detail: fmt.Sprintf("by uid %d", c.uid)})
	if err == nil {
		err = k.store.KeepLocked(false)
	}
	if err != nil && k.locked.Load() {
		k.store.Lock()
		return wire.Status{}, err
	}
	k.locked.Store(false)
	return k.status(c), nil
}

func (k *Keeper) getStatus(c *call, _ wire.None) (wire.Status, error) {
	if k.isOwner(c.uid) {
		// Administrative commands ask when they have written rows of their own.
		k.audit.CatchUp()
	}
	status := k.status(c)
	if !c.noWait {
		status.Warnings = append(status.Warnings, k.upstreamWarnings(c)...)
	}
	return status, nil
}

// status describes the daemon to c, which may be nil.
func (k *Keeper) status(c *call) wire.Status {
	p, err := k.livePolicy()
	s := wire.Status{
		Version: version.Version, Mode: "multi-user", Caps: "cgroups",
		Locked: k.locked.Load(), PolicyValid: err == nil, Warnings: []string{},
	}
	if k.singleUser() {
		s.Mode, s.Warnings = "single-user", append(s.Warnings, SingleUserWarning)
	}
	if !k.launcher.Cgroups {
		s.Caps = "rlimits"
		s.Warnings = append(s.Warnings, "no cgroup is delegated: rlimits cap the memory of each process rather than of a run, and a grant that sets memory is refused")
	}
	if !k.launcher.NoSwap {
		s.Warnings = append(s.Warnings, "a sandbox's files cannot be kept out of swap here; use encrypted swap or none")
	}
	if c != nil && c.agent != nil {
		s.Agent = c.agent.Name
	}
	if c != nil && k.isOwner(c.uid) {
		runs, mounts := k.held()
		s.Load = &wire.Load{PID: os.Getpid(), Agents: len(p.Agents), Grants: len(p.Grants), Mounts: len(mounts), Goroutines: runtime.NumGoroutine()}
		for _, r := range runs {
			if !r.isDone() {
				s.Load.Runs++
			}
		}
	}
	return s
}
