package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/backup"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

func (a *app) backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "backup FILE", Short: "Write an encrypted copy of the store, its key and the audit log", Args: arguments("FILE"),
		Long: "Write an encrypted copy of the store, its key and the audit log to FILE, or to\n" +
			"standard output if that is -. The daemon may be running. The policy is not included.",
		Example: "  " + program + " backup --recipient age1… secrets.age\n  " + program + " backup --passphrase secrets.age",
	}
	recipients := cmd.Flags().StringArray("recipient", nil, "encrypt to this age public `KEY` (repeats)")
	usePassphrase := cmd.Flags().Bool("passphrase", false, "encrypt with a passphrase, from a hidden prompt or standard input")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *usePassphrase == (len(*recipients) > 0) {
			return withHint(errors.New("want either --recipient or --passphrase"), "see '%s --help'", cmd.CommandPath())
		} else if args[0] == "-" {
			return a.backupToStdout(*recipients)
		}
		// Reading the store means giving up root, after which FILE could be
		// neither put in place nor cleared away. So a second process reads it.
		child := &exec.Cmd{
			Path: "/proc/self/exe", Stdin: os.Stdin, Stderr: os.Stderr,
			Args: []string{program, "--home=" + a.home, "backup", "-", fmt.Sprint("--passphrase=", *usePassphrase)},
		}
		for _, r := range *recipients {
			child.Args = append(child.Args, "--recipient="+r)
		}
		return saveOutput(child, args[0])
	}
	return cmd
}

// saveOutput makes path hold all of cmd's output, or leaves it as it was.
func saveOutput(cmd *exec.Cmd, path string) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return withHint(fmt.Errorf("%s is not a regular file", path), "name a file, or - for standard output")
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	f, err := os.CreateTemp(dir.Name(), ".backup-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	// Ctrl-C reaches the child too, and this process stays to clear up.
	_, stop := signal.NotifyContext(context.Background(), unix.SIGINT, unix.SIGTERM)
	defer stop()
	cmd.Stdout = f
	if err := cmd.Run(); cmd.ProcessState != nil && cmd.ProcessState.ExitCode() == 1 {
		return exitStatus(1) // it has said why
	} else if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return errors.Join(os.Rename(f.Name(), path), dir.Sync())
}

func backupRecipients(keys []string) ([]age.Recipient, error) {
	if len(keys) > 0 {
		to, err := age.ParseRecipients(keyLines([]byte(strings.Join(keys, "\n"))))
		if err != nil {
			return nil, withHint(errors.New("--recipient: want an age public key"), "age-keygen prints one, which starts with age1")
		}
		return to, nil
	}
	passphrase, err := newPassphrase("Passphrase for the backup")
	defer passphrase.Wipe()
	if err != nil {
		return nil, err
	}
	to, err := age.NewScryptRecipient(string(passphrase.Reveal()))
	return []age.Recipient{to}, err
}

// keyLines drops the BOM and the spaces that age's parsers refuse.
func keyLines(text []byte) io.Reader {
	lines := bytes.Split(bytes.TrimPrefix(text, []byte("\ufeff")), []byte("\n"))
	for i := range lines {
		lines[i] = bytes.TrimSpace(lines[i])
	}
	return bytes.NewReader(bytes.Join(lines, []byte("\n")))
}

func (a *app) backupToStdout(recipients []string) error {
	if term.IsTerminal(int(os.Stdout.Fd())) {
		return withHint(errors.New("a backup is not for a terminal"), "name a file, or redirect the output")
	}
	if err := account.Undumpable(); err != nil {
		return err
	}
	to, err := backupRecipients(recipients)
	if err != nil {
		return err
	}
	var snapshot backup.Snapshot
	defer func() { snapshot.Close() }()
	ad, err := a.openAdmin(func(ad *admin) (err error) {
		if err = ad.record("store.backup"); err == nil {
			snapshot, err = backup.Take(ad.store, ad.log)
		}
		return err
	})
	if err != nil {
		return err
	}
	defer ad.close()
	return snapshot.Encrypt(os.Stdout, to)
}

// excludeDaemon keeps a daemon, which would hold the old keys, from the state
// until the file that it returns is closed.
func excludeDaemon(l home.Layout) (*os.File, error) {
	lock, err := keeper.LockState(l.State, keeper.Setup(l).Keeper)
	if errors.Is(err, keeper.ErrInUse) {
		return nil, withHint(err, "stop the daemon first, as with 'systemctl stop %s'", program)
	} else if err != nil {
		return nil, err
	}
	dir, err := os.OpenRoot(l.State)
	if err == nil {
		err = errors.Join(backup.Sweep(dir), dir.Close(), account.Undumpable())
	}
	if err != nil {
		lock.Close()
		return nil, err
	}
	return lock, nil
}

func (a *app) restoreCommand() *cobra.Command {
	var storePassphrase passphraseSource
	cmd := &cobra.Command{
		Use: "restore FILE", Short: "Put a backup in place of the store", Args: arguments("FILE"),
		Long: "Put the backup in FILE, or on standard input if that is -, in place of the store. The\n" +
			"daemon must be stopped. Without --identity, the backup's passphrase comes from a hidden\n" +
			"prompt or standard input. The backup's audit log is used only where there is none.",
	}
	identity := cmd.Flags().String("identity", "", "decrypt with the age identity in `FILE`")
	overwrite := cmd.Flags().Bool("overwrite", false, "replace a store that has items")
	storePassphrase.flag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		l, err := a.layout()
		if err = errors.Join(err, storePassphrase.open(), account.Undumpable()); err != nil {
			return err
		}
		archive, err := openBackup(args[0], *identity)
		if err != nil {
			return err
		}
		if err := makeHome(l); err != nil {
			return err
		}
		return restore(l, archive, backup.Restore{
			Dir: l.State, Overwrite: *overwrite, Passphrase: storePassphrase.ask,
			Row: audit.Row{Surface: audit.Admin, Event: "store.restore", Result: audit.Allowed, Detail: whoami()},
		})
	}
	return cmd
}

func restore(l home.Layout, archive io.Reader, how backup.Restore) error {
	lock, err := excludeDaemon(l)
	if err != nil {
		return err
	}
	defer lock.Close()
	var done backup.Restored
	err = account.Become(keeper.Setup(l).Keeper, func() (err error) {
		done, err = how.From(archive)
		return err
	})
	switch {
	case errors.Is(err, backup.ErrNotEmpty):
		return withHint(err, "back the store up, then pass --overwrite")
	case errors.Is(err, backup.ErrUnusable):
		return withHint(err, "move that file away, with its -wal and -shm files, and restore again")
	case err != nil:
		return err
	case done.KeptLog:
		fmt.Printf("Restored the store (items: %d), and kept this host's audit log.\nThe backup's callIds and spent uses count here too; its audit rows stay in the backup.\n", done.Items)
	default:
		fmt.Printf("Restored the store (items: %d) and the audit log.\n", done.Items)
	}
	if done.OldKey != "" {
		fmt.Printf("The key that was here is now %s. Remove it unless you still need its store.\n", done.OldKey)
	}
	return nil
}

func openBackup(path, identityFile string) (io.Reader, error) {
	if path == "-" && identityFile == "" {
		return nil, withHint(errors.New("standard input cannot carry both the backup and its passphrase"), "name the backup's file")
	}
	f, err := openInput(path)
	if err != nil {
		return nil, err
	}
	identities, err := backupIdentities(identityFile)
	if err != nil {
		return nil, err
	}
	archive, err := age.Decrypt(f, identities...)
	if _, ok := errors.AsType[*age.NoIdentityMatchError](err); ok {
		return nil, withHint(errors.New("that passphrase or identity does not open the backup"),
			"a backup made with --recipient needs --identity, and one made with --passphrase does not")
	} else if err != nil {
		// The library's message would quote the file's first line.
		return nil, fmt.Errorf("%s is not a backup, or is damaged", path)
	}
	return archive, nil
}

func backupIdentities(path string) ([]age.Identity, error) {
	if path == "" {
		passphrase, err := readValue("Passphrase of the backup")
		defer passphrase.Wipe()
		if err != nil {
			return nil, err
		}
		with, err := age.NewScryptIdentity(string(passphrase.Reveal()))
		if err != nil {
			return nil, errors.New("want the backup's passphrase, or --identity")
		}
		return []age.Identity{with}, nil
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := secret.Read(f)
	defer text.Wipe()
	identities, parseErr := age.ParseIdentities(keyLines(text.Reveal()))
	if err != nil || parseErr != nil {
		return nil, fmt.Errorf("%s: want an age identity file in UTF-8, as age-keygen writes", path)
	}
	return identities, nil
}

func (a *app) rekeyCommand() *cobra.Command {
	var current passphraseSource
	cmd := &cobra.Command{
		Use: "rekey", Short: "Encrypt the store again under new keys", Args: arguments(),
		Long: "Encrypt every item again under new keys. The daemon must be stopped. A store with a\n" +
			"passphrase gets a new one, from a hidden prompt or standard input. Earlier backups\n" +
			"hold their own keys, and can still be restored.",
	}
	toPassphrase := cmd.Flags().Bool("passphrase", false, "change from a key file to a passphrase")
	toKeyFile := cmd.Flags().Bool("key-file", false, "change from a passphrase to a key file")
	cmd.MarkFlagsMutuallyExclusive("passphrase", "key-file")
	current.flag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		l, err := a.layout()
		if err = errors.Join(err, current.open()); err != nil {
			return err
		}
		lock, err := excludeDaemon(l)
		if err != nil {
			return err
		}
		defer lock.Close()
		return a.withAdmin(func(ad *admin) error {
			status, err := ad.store.Status()
			if err = errors.Join(err, ad.unlock(current.ask)); err != nil {
				return err
			}
			return ad.rekey(*toPassphrase || status.Passphrase && !*toKeyFile)
		})
	}
	return cmd
}

func (ad *admin) rekey(usePassphrase bool) (err error) {
	var passphrase secret.Value
	where := "in " + filepath.Join(ad.store.Dir.Name(), store.KeyFile)
	if usePassphrase {
		if passphrase, err = newPassphrase("New passphrase"); err != nil {
			return err
		}
		defer passphrase.Wipe()
		where = "under the new passphrase"
	}
	if err := ad.record("store.rekey"); err != nil {
		return err
	}
	if err := ad.store.Rekey(passphrase); errors.Is(err, store.ErrIntegrity) {
		return withHint(err, "nothing was changed; remove what '%s item list' shows as damaged", program)
	} else if err != nil {
		return err
	}
	fmt.Printf("Encrypted the store again. Its new key is %s.\n", where)
	return nil
}
