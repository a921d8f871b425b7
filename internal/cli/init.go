package cli

import (
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

//go:embed policy.toml
var starterPolicy []byte

func (a *app) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "init", Short: "Make the store and a commented policy", Args: arguments(),
		Long: "Make the store and a commented policy. By default the store's key is a 0600 file\n" +
			"beside it, so that the daemon can start unattended.",
	}
	usePassphrase := cmd.Flags().Bool("passphrase", false, "protect the key with a passphrase; the daemon then starts locked")
	cmd.RunE = func(*cobra.Command, []string) error {
		l, err := a.layout()
		if err != nil {
			return err
		}
		var passphrase secret.Value
		if *usePassphrase {
			if passphrase, err = newPassphrase("New passphrase"); err != nil {
				return err
			}
			defer passphrase.Wipe()
		}
		if err := makeHome(l); err != nil {
			return err
		}
		if err := makeStore(l, passphrase); err != nil {
			return err
		}
		fmt.Printf("Made the store in %s.\nNext: add a secret with '%s item add', and grant it in %s.\n",
			l.State, program, filepath.Join(l.Policy, policyfs.MainFile))
		return nil
	}
	return cmd
}

// makeHome makes the directories and the policy, and leaves alone those that exist.
func makeHome(l home.Layout) error {
	defer unix.Umask(unix.Umask(0o022))
	for _, dir := range []string{l.Policy, filepath.Join(l.Policy, policyfs.DropIns), filepath.Dir(l.State)} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	f, err := os.OpenFile(filepath.Join(l.Policy, policyfs.MainFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		_, err = f.Write(starterPolicy)
		err = errors.Join(err, f.Close())
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := os.Mkdir(l.State, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if entries, err := os.ReadDir(l.State); err != nil || len(entries) > 0 {
		return err
	}
	if info, err := os.Stat(l.Policy); err == nil && account.Privileged() && filepath.Dir(l.Socket) == l.Policy && info.Mode()&0o001 == 0 {
		say("warning", "agents cannot reach the socket until you run: chmod o+x "+l.Policy)
	}
	id := keeper.Setup(l).Keeper
	return errors.Join(os.Chown(l.State, id.UID, id.GID), os.Chmod(l.State, 0o700))
}

// makeStore gives up root.
func makeStore(l home.Layout, passphrase secret.Value) error {
	info, err := os.Stat(l.State)
	if err != nil {
		return err
	}
	row := audit.Row{Surface: audit.Admin, Event: "store.init", Result: audit.Allowed, Detail: whoami()}
	return account.Become(account.Owner(info), func() error {
		// The log comes first, so that a store never exists without one.
		log, err := audit.Open(filepath.Join(l.State, audit.DatabaseFile), true)
		if err != nil {
			return err
		}
		defer log.Close()
		if err := store.Create(l.State, passphrase); err != nil {
			return err
		}
		return log.Append(row)
	})
}
