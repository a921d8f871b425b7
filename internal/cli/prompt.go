package cli

import (
	"bytes"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"abadge-sandbox/internal/secret"
)

func interactive() bool { return term.IsTerminal(int(os.Stdin.Fd())) }

// prompt reads one line from a terminal without showing it.
func prompt(tty *os.File, what string) (secret.Value, error) {
	fd := int(tty.Fd())
	state, err := term.GetState(fd)
	if err != nil {
		return secret.Value{}, err
	}
	// An interrupt would otherwise leave the terminal without echo.
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, unix.SIGINT, unix.SIGTERM)
	defer close(interrupted)
	defer signal.Stop(interrupted)
	go func() {
		if _, ok := <-interrupted; ok {
			_ = term.Restore(fd, state)
			os.Exit(130)
		}
	}()
	fmt.Fprintf(os.Stderr, "%s: ", what)
	line, err := term.ReadPassword(fd)
	fmt.Fprintln(os.Stderr)
	// The rest of a paste would go to the shell, and into its history. A terminal
	// also cuts a line at 4095 bytes without a word.
	pending, _ := unix.IoctlGetInt(fd, unix.TIOCINQ)
	if err == nil && (pending > 0 || len(line) >= 4095) {
		_ = unix.IoctlSetInt(fd, unix.TCFLSH, unix.TCIFLUSH)
		err = withHint(errors.New("a prompt takes one line of less than 4 KiB"), "pipe the value in, or use --field NAME=@FILE")
	}
	return secret.New(line), err
}

// readValue takes a value from a hidden prompt, or from standard input.
func readValue(what string) (secret.Value, error) {
	if interactive() {
		return prompt(os.Stdin, what)
	}
	value, err := secret.Read(os.Stdin)
	return value.TrimLine(), err
}

// newPassphrase reads a passphrase, twice if it is typed.
func newPassphrase(what string) (secret.Value, error) {
	passphrase, err := readValue(what)
	if err != nil {
		return passphrase, err
	} else if len(passphrase.Reveal()) == 0 || bytes.ContainsAny(passphrase.Reveal(), "\r\n") {
		return passphrase, errors.New("want a passphrase of one line that is not empty")
	} else if !interactive() {
		return passphrase, nil
	}
	again, err := prompt(os.Stdin, "Again")
	defer again.Wipe()
	if err == nil && subtle.ConstantTimeCompare(passphrase.Reveal(), again.Reveal()) != 1 {
		err = errors.New("the passphrases differ")
	}
	return passphrase, err
}

// passphraseSource is for commands whose standard input is taken by a value.
type passphraseSource struct {
	path string
	file *os.File
}

func (p *passphraseSource) flag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&p.path, "passphrase-file", "", "read the store's passphrase from `FILE` rather than the terminal")
}

// open must be called before root is given up.
func (p *passphraseSource) open() (err error) {
	if p.path != "" {
		p.file, err = os.Open(p.path)
	}
	return err
}

func (p *passphraseSource) ask() (secret.Value, error) {
	if p.file != nil {
		defer p.file.Close()
		passphrase, err := secret.Read(p.file)
		return passphrase.TrimLine(), err
	}
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return secret.Value{}, withHint(errors.New("this needs the store's passphrase, and there is no terminal"), "pass --passphrase-file")
	}
	defer tty.Close()
	return prompt(tty, "Passphrase")
}

// openInput opens a file that the user named, where "-" is standard input.
func openInput(path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(os.Stdin), nil
	}
	return os.Open(path)
}
