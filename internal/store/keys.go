package store

import (
	"bytes"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"filippo.io/age"

	"abadge-sandbox/internal/secret"
)

func encrypt(to age.Recipient, plain []byte) ([]byte, error) {
	var sealed bytes.Buffer
	w, err := age.Encrypt(&sealed, to)
	if err != nil {
		return nil, err
	}
	if _, err := w.Write(plain); err != nil {
		return nil, err
	}
	err = w.Close()
	return sealed.Bytes(), err
}

func decrypt(with age.Identity, sealed []byte) ([]byte, error) {
	r, err := age.Decrypt(bytes.NewReader(sealed), with)
	if err != nil {
		return nil, err
	}
	// One buffer that is large enough, so that growing it leaves no copies.
	plain := make([]byte, len(sealed))
	n := 0
	for err == nil {
		var more int
		more, err = r.Read(plain[n:])
		n += more
	}
	if err != io.EOF { //nolint:errorlint // A cut payload gives an error that wraps an EOF.
		clear(plain)
		return nil, err
	}
	return plain[:n], nil
}

func wrap(master *age.X25519Identity, passphrase secret.Value) ([]byte, error) {
	to, err := age.NewScryptRecipient(string(passphrase.Reveal()))
	if err != nil {
		return nil, err
	}
	return encrypt(to, []byte(master.String()))
}

// createKeyFile never replaces a key: it may be the only one for a backup.
func (s *Store) createKeyFile(master *age.X25519Identity) error {
	f, err := s.Dir.OpenFile(KeyFile, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s holds a key file and no store; move the key away first", s.Dir.Name())
	} else if err != nil {
		return err
	}
	_, err = fmt.Fprintln(f, master)
	if err = errors.Join(err, f.Sync(), f.Close(), s.syncDir()); err != nil {
		_ = s.Dir.Remove(KeyFile)
	}
	return err
}

func (s *Store) syncDir() error {
	dir, err := s.Dir.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// FileKey reads the master key of a store that has no passphrase.
func (s *Store) FileKey() (secret.Value, error) {
	f, err := s.Dir.Open(KeyFile)
	if errors.Is(err, fs.ErrNotExist) && s.credential != nil {
		return secret.Read(s.credentialText())
	} else if errors.Is(err, fs.ErrNotExist) {
		return secret.Value{}, fmt.Errorf("the store's key is neither in %s nor passed as the systemd credential %s", s.Dir.Name(), Credential)
	} else if err != nil {
		return secret.Value{}, fmt.Errorf("cannot read the store's key: %w", err)
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || info.Mode()&0o077 != 0 {
		return secret.Value{}, fmt.Errorf("%s is open to other accounts; chmod it to 0600", f.Name())
	}
	// After an interrupted restore, either may be the one that fits.
	return secret.Read(io.MultiReader(f, s.credentialText()))
}

// PassphraseKey recovers the master key of a store that has a passphrase.
func (s *Store) PassphraseKey(passphrase secret.Value) (secret.Value, error) {
	var wrapped []byte
	if err := s.db.QueryRow(`SELECT wrapped FROM master`).Scan(&wrapped); err != nil {
		return secret.Value{}, err
	}
	with, err := age.NewScryptIdentity(string(passphrase.Reveal()))
	if err != nil {
		return secret.Value{}, errors.New("the passphrase is empty")
	}
	key, err := decrypt(with, wrapped)
	if err != nil {
		return secret.Value{}, errors.New("wrong passphrase")
	}
	return secret.New(key), nil
}

// Unlock takes the master key, as the text of an age identity file.
func (s *Store) Unlock(key secret.Value) error {
	var recipient string
	if err := s.db.QueryRow(`SELECT recipient FROM master`).Scan(&recipient); err != nil {
		return err
	}
	for word := range strings.FieldsSeq(strings.TrimPrefix(string(key.Reveal()), "\ufeff")) {
		if master, err := age.ParseX25519Identity(word); err == nil && master.Recipient().String() == recipient {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.master, s.profiles = master, map[string]*age.X25519Identity{}
			return nil
		}
	}
	return errors.New("that is not this store's key")
}

// Lock forgets the keys.
func (s *Store) Lock() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.master, s.profiles = nil, nil
}

// Locked reports whether s lacks the keys to read items.
func (s *Store) Locked() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.master == nil
}

// profileKey opens the identity of the profile whose row has these columns.
func (s *Store) profileKey(recipient string, sealed []byte) (*age.X25519Identity, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.master == nil {
		return nil, ErrLocked
	}
	if key := s.profiles[recipient]; key != nil {
		return key, nil
	}
	text, err := decrypt(s.master, sealed)
	if err != nil {
		return nil, ErrIntegrity
	}
	defer clear(text)
	key, err := age.ParseX25519Identity(string(text))
	if err != nil || key.Recipient().String() != recipient {
		return nil, ErrIntegrity
	}
	s.profiles[recipient] = key
	return key, nil
}

// profileRecipient returns the public key of a profile, making it if need be.
func profileRecipient(tx *sql.Tx, name string) (age.Recipient, error) {
	var recipient string
	if err := tx.QueryRow(`SELECT recipient FROM profiles WHERE name = ?`, name).Scan(&recipient); err == nil {
		return age.ParseX25519Recipient(recipient)
	} else if !errors.Is(err, sql.ErrNoRows) {
		return nil, err
	}
	if err := tx.QueryRow(`SELECT recipient FROM master`).Scan(&recipient); err != nil {
		return nil, err
	}
	master, err := age.ParseX25519Recipient(recipient)
	if err != nil {
		return nil, err
	}
	key, err := age.GenerateX25519Identity()
	if err != nil {
		return nil, err
	}
	sealed, err := encrypt(master, []byte(key.String()))
	if err != nil {
		return nil, err
	}
	_, err = tx.Exec(`INSERT INTO profiles VALUES (?, ?, ?)`, name, key.Recipient().String(), sealed)
	return key.Recipient(), err
}
