package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/version"
	"abadge-sandbox/internal/wire"
)

// Daemon describes a daemon to run.
type Daemon struct {
	Log   hclog.Logger
	Ready func() // called once it serves
	Home  home.Layout
	// Private, if set, takes the place of Home.
	Private *Private
}

// Private is a daemon that serves one front, with no store.
type Private struct {
	Policy policyfs.Setup // with Fixed and Caller
	Socket string
	Audit  *os.File // may be nil
	Pool   bool
}

// Setup returns the terms on which this process would run a daemon on l.
func Setup(l home.Layout) policyfs.Setup {
	setup := policyfs.Setup{Dir: l.Policy, State: l.State, Keeper: account.Keeper()}
	if !account.Privileged() {
		setup.Only = new(account.Self())
	} else if info, err := os.Stat(l.State); err == nil && account.Owner(info).UID == account.Reserved {
		// The store was made before the host had the keeper's account.
		setup.Keeper = account.Owner(info)
	}
	return setup
}

// Run starts the launcher, gives up root, and serves until ctx ends.
func (d Daemon) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	k := &Keeper{
		ctx: ctx, log: d.Log, started: time.Now(), wake: make(chan struct{}, 1),
		agents: map[string]*agentState{}, runs: map[string]*run{}, mounts: map[string]*mount{},
		rates: map[rateKey]*rate.Limiter{}, shares: map[int]*share{}, authority: sync.OnceValues(egress.NewCA),
	}
	// net/http logs what a peer sent out of turn, which may be an echo of a value.
	log.SetOutput(io.Discard)
	socket, pool, open := d.Home.Socket, true, func() error { return k.openState(d.Home.State) }
	if d.Private != nil {
		k.setup, socket, pool = d.Private.Policy, d.Private.Socket, d.Private.Pool
		open = func() (err error) {
			k.audit, err = audit.OpenPrivate(d.Private.Audit)
			return err
		}
	} else {
		k.setup = Setup(d.Home)
		lock, err := LockState(d.Home.State, k.setup.Keeper)
		if err != nil {
			return err
		}
		defer lock.Close()
	}

	var err error
	if k.launcher, err = ns.Start(ns.Config{Policy: k.setup, Pool: pool}); err != nil {
		return err
	}
	defer k.launcher.Close()
	listener, err := k.listen(socket)
	if err != nil {
		return err
	}
	defer listener.Close()
	// Only now does the process touch a key or a byte from an agent.
	if err := errors.Join(account.Become(k.setup.Keeper, open), account.Undumpable()); err != nil {
		return err
	}
	defer k.closeState()
	if err := k.begin(); err != nil {
		return err
	}
	d.Ready()

	k.vaultReader()
	k.busy.Go(k.sweeper)
	k.busy.Go(func() { k.accept(listener) })
	select {
	case <-ctx.Done():
	case <-k.launcher.Exited():
		err = ns.ErrGone
	}
	stop()
	listener.Close()
	k.stopUpstreams()
	k.busy.Wait()
	k.flushDenials()
	k.note(audit.Row{Event: "daemon.stop"})
	return err
}

// ErrInUse reports that another process holds the lock of LockState.
var ErrInUse = errors.New("another daemon is using")

// LockState makes sure that no other daemon uses the state directory.
func LockState(dir string, keeper account.ID) (*os.File, error) {
	lock, err := os.Open(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s", store.ErrNoStore, dir)
	} else if err != nil {
		return nil, err
	}
	info, err := lock.Stat()
	switch {
	case err != nil:
	case account.Owner(info).UID != keeper.UID:
		err = fmt.Errorf("%s belongs to uid %d, and this daemon keeps secrets as uid %d; start it as whoever ran init", dir, account.Owner(info).UID, keeper.UID)
	case info.Mode()&0o077 != 0:
		err = fmt.Errorf("%s is open to other accounts; chmod it to 0700", dir)
	case unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil:
		err = fmt.Errorf("%w %s", ErrInUse, dir)
	default:
		return lock, nil
	}
	lock.Close()
	return nil, err
}

func (k *Keeper) listen(path string) (*net.UnixListener, error) {
	if path[0] == '@' {
		return wire.Listen(path)
	}
	// The mode comes from the umask, so there is no moment with another. Among
	// several accounts it is open to all: the keeper goes by the caller's uid.
	mask := 0o077
	if !k.singleUser() {
		mask = 0
	}
	defer unix.Umask(unix.Umask(mask))
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return wire.Listen(path)
}

func (k *Keeper) openState(dir string) (err error) {
	if k.store, err = store.Open(dir); err != nil {
		return err
	}
	k.audit, err = audit.Open(filepath.Join(dir, audit.DatabaseFile), false)
	return err
}

func (k *Keeper) closeState() {
	if k.store != nil {
		k.store.Close()
	}
	k.audit.Close()
}

// begin sweeps what the last daemon left, and takes up the keys and the policy.
func (k *Keeper) begin() error {
	rows := k.log.Named("audit")
	if err := k.audit.ShipTo(func(line []byte) { rows.Info(string(line)) }); err != nil {
		return err
	}
	if err := k.audit.Sweep(); err != nil {
		return fmt.Errorf("%w: %w", errAudit, err)
	}
	if k.store != nil {
		if err := k.unlockAtStart(); err != nil {
			return err
		}
	}
	if _, err := k.livePolicy(); err != nil {
		return err
	}
	status := k.status(nil)
	for _, warning := range status.Warnings {
		k.log.Info(warning)
	}
	k.log.Info("serving", "version", version.Version, "mode", status.Mode, "caps", status.Caps, "locked", status.Locked)
	return nil
}
