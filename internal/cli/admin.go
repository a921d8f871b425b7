package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

// admin is the state, open for an administrative command. Opening it gives up
// root for the store's owner, so a command reads its other input first.
type admin struct {
	store  *store.Store
	log    *audit.Log
	daemon *wire.Client
	who    string
	wrote  bool
	// socketDir keeps the socket in reach once root is given up.
	socketDir *os.File
}

// openAdmin opens the state, and calls opened while its path can still be reached.
func (a *app) openAdmin(opened func(*admin) error) (*admin, error) {
	l, err := a.layout()
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(l.State)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s", store.ErrNoStore, l.State)
	} else if err != nil {
		return nil, err
	}
	owner := account.Owner(info)
	if !account.Privileged() && owner.UID != os.Geteuid() {
		return nil, withHint(fmt.Errorf("the store in %s belongs to another account", l.State), "run this with sudo")
	}
	ad := &admin{who: whoami(), daemon: &wire.Client{}}
	if ad.socketDir, err = os.Open(filepath.Dir(l.Socket)); err == nil {
		ad.daemon.Sockets = []string{fmt.Sprintf("/proc/self/fd/%d/%s", ad.socketDir.Fd(), filepath.Base(l.Socket))}
	}
	if !account.Privileged() {
		ad.daemon.Sockets = append(ad.daemon.Sockets, filepath.Join(l.State, filepath.Base(l.Socket)))
	}
	err = account.Become(owner, func() (err error) {
		if ad.store, err = store.Open(l.State); err == nil {
			ad.log, err = audit.Open(filepath.Join(l.State, audit.DatabaseFile), false)
		}
		if err == nil && opened != nil {
			err = opened(ad)
		}
		return err
	})
	return ad, errors.Join(err, account.Undumpable())
}

// withAdmin runs do on the open state.
func (a *app) withAdmin(do func(*admin) error) error {
	ad, err := a.openAdmin(nil)
	if err != nil {
		return err
	}
	defer ad.close()
	return do(ad)
}

func whoami() string {
	who := fmt.Sprintf("by uid %d", os.Getuid())
	if sudoer := os.Getenv("SUDO_USER"); sudoer != "" {
		who += " for " + audit.Clip(sudoer, 64)
	}
	return who
}

func (ad *admin) close() {
	if ad.wrote {
		// So that a daemon, if there is one, ships the new rows now.
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = ad.daemon.Do(ctx, wire.Request{Op: wire.OpStatus, NoWait: true})
	}
	ad.store.Close()
	ad.log.Close()
	ad.socketDir.Close()
}

// record audits an act, once for each of items or else once. Call it before the
// act is committed, and do not commit if it fails.
func (ad *admin) record(event string, items ...item.Info) error {
	row := audit.Row{Surface: audit.Admin, Event: event, Result: audit.Allowed, Detail: ad.who}
	rows := []audit.Row{row}
	if len(items) > 0 {
		rows = nil
	}
	for _, info := range items {
		row.ItemID, row.Item, row.Profile = info.ID, info.String(), item.ProfileID(info.Profile)
		row.Detail = fmt.Sprintf("version %d, %s", info.Version, ad.who)
		rows = append(rows, row)
	}
	ad.wrote = true
	if err := ad.log.Append(rows...); err != nil {
		return fmt.Errorf("the audit log cannot be written, so nothing was changed: %w", err)
	}
	return nil
}

// masterKey reads the key file, or gets the passphrase by calling ask.
func (ad *admin) masterKey(ask func() (secret.Value, error)) (secret.Value, error) {
	status, err := ad.store.Status()
	if err != nil {
		return secret.Value{}, err
	} else if !status.Passphrase {
		return ad.store.FileKey()
	}
	passphrase, err := ask()
	if err != nil {
		return secret.Value{}, err
	}
	defer passphrase.Wipe()
	return ad.store.PassphraseKey(passphrase)
}

// unlock lets this command read items.
func (ad *admin) unlock(ask func() (secret.Value, error)) error {
	key, err := ad.masterKey(ask)
	if err != nil {
		return err
	}
	defer key.Wipe()
	return ad.store.Unlock(key)
}

// loadPolicy reads and checks the policy as a daemon would.
func (a *app) loadPolicy() (*policy.Policy, error) {
	l, err := a.layout()
	if err != nil {
		return nil, err
	}
	p, _, err := policyfs.Load(keeper.Setup(l), nil)
	return p, err
}

// definedItems returns the policy's own items. A broken policy must not stand
// in the way of rotating a secret, so then there are none.
func (a *app) definedItems() map[string]*policy.Item {
	p, _ := a.loadPolicy()
	return cmp.Or(p, &policy.Policy{}).Items
}
