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
	"abadge-sandbox/internal/sqlite"
)

// Rekey gives the unlocked store s a new master key and new profile keys, and
// encrypts every item again: whoever held the old master key and a copy of the
// store knows the old profile keys too. With an empty passphrase the key goes
// into the key file. It leaves s locked.
func (s *Store) Rekey(passphrase secret.Value) error {
	defer s.Lock()
	master, err := age.GenerateX25519Identity()
	if err != nil {
		return err
	}
	var wrapped []byte
	var fileKey secret.Value
	if len(passphrase.Reveal()) == 0 {
		fileKey = secret.New(fmt.Appendln(nil, master))
	} else if wrapped, err = wrap(master, passphrase); err != nil {
		return err
	}
	return s.switchKey(fileKey, func() error {
		return sqlite.Write(s.db, func(tx *sql.Tx) error {
			if _, err := tx.Exec(`UPDATE master SET recipient = ?, wrapped = ?`, master.Recipient().String(), wrapped); err != nil {
				return err
			}
			profiles, err := column(tx, `SELECT name FROM profiles`)
			for i := 0; err == nil && i < len(profiles); i++ {
				err = s.rekeyProfile(tx, profiles[i])
			}
			return err
		})
	})
}

func (s *Store) rekeyProfile(tx *sql.Tx, name string) error {
	var recipient string
	var sealed []byte
	err := tx.QueryRow(`DELETE FROM profiles WHERE name = ? RETURNING recipient, identity`, name).Scan(&recipient, &sealed)
	if err != nil {
		return err
	}
	old, err := s.profileKey(recipient, sealed)
	if err != nil {
		return fmt.Errorf("profile %s: %w", name, err)
	}
	to, err := profileRecipient(tx, name)
	if err != nil {
		return err
	}
	ids, err := column(tx, `SELECT id FROM items WHERE profile = ?`, name)
	if err != nil {
		return err
	}
	for _, id := range ids {
		if err := tx.QueryRow(`SELECT payload FROM items WHERE id = ?`, id).Scan(&sealed); err != nil {
			return err
		}
		plain, err := decrypt(old, sealed)
		if err != nil {
			return fmt.Errorf("%s: %w", id, ErrIntegrity)
		}
		sealed, err = encrypt(to, plain)
		clear(plain)
		if err != nil {
			return err
		}
		if _, err := tx.Exec(`UPDATE items SET payload = ? WHERE id = ?`, sealed, id); err != nil {
			return err
		}
	}
	return nil
}

func column(tx *sql.Tx, query string, args ...any) (values []string, err error) {
	rows, err := tx.Query(query, args...)
	err = sqlite.Each(rows, err, func() error {
		values = append(values, "")
		return rows.Scan(&values[len(values)-1])
	})
	return values, err
}

// Snapshot writes the database as it is at one moment to the new file path.
func (s *Store) Snapshot(path string) error { return sqlite.Snapshot(s.db, path) }

// CopyTo makes the store in dir, which need not exist yet, the same as s.
// fileKey is s's master key, or empty if s has a passphrase.
func (s *Store) CopyTo(dir string, fileKey secret.Value) error {
	to, err := open(dir, true)
	if err != nil {
		return err
	}
	defer to.Close()
	return to.switchKey(fileKey, func() error { return sqlite.Copy(to.db, s.db) })
}

// switchKey runs commit, a transaction that moves the database to another
// master key, and leaves fileKey in the key file, or no file if it is empty.
//
// The two files cannot change as one. So the key file holds both keys while the
// database changes, and Unlock picks the one that fits. It stays so if commit
// fails, since a commit that reports an error may still have reached the disk.
func (s *Store) switchKey(fileKey secret.Value, commit func() error) error {
	old, err := s.Dir.ReadFile(KeyFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	defer clear(old)
	if len(fileKey.Reveal()) > 0 {
		// With the credential's too, so that the key file is always enough to seal.
		both, err := secret.Read(io.MultiReader(bytes.NewReader(old), s.credentialText(), strings.NewReader("\n"), bytes.NewReader(fileKey.Reveal())))
		defer both.Wipe()
		if err == nil {
			err = s.replaceKeyFile(both.Reveal())
		}
		if err != nil {
			return err
		}
	}
	if err := commit(); err != nil {
		return err
	}
	// The journal still holds what the old key opens.
	_, err = s.db.Exec(`PRAGMA wal_checkpoint(TRUNCATE)`)
	if err = errors.Join(err, s.replaceKeyFile(fileKey.Reveal())); err != nil {
		return fmt.Errorf("the change is made, but the old key may remain on disk; run 'abadge-sandbox rekey': %w", err)
	}
	return nil
}

func (s *Store) replaceKeyFile(text []byte) error {
	const next = KeyFile + ".next"
	f, err := s.Dir.OpenFile(next, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = s.Dir.Remove(next) }()
	_, err = f.Write(text)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = s.Dir.Rename(next, KeyFile)
	}
	if err == nil && len(text) == 0 {
		err = s.Dir.Remove(KeyFile)
	}
	return errors.Join(err, s.syncDir())
}
