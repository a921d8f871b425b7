// Package store keeps items encrypted in SQLite.
//
// A master key, which is an age identity, opens one age identity for each
// profile, and that opens the profile's items. Adding an item needs only the
// public halves. Labels, profiles, versions and times are in the clear; kind,
// tags, field names and values are not.
package store

import (
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"filippo.io/age"

	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/sqlite"
)

// The store's files in the state directory.
const (
	DatabaseFile = "items.db"
	KeyFile      = "key"
)

// CryptoVersion identifies how payloads are encrypted.
const CryptoVersion = 1

// Errors that callers tell apart.
var (
	ErrNoStore   = errors.New("there is no store")
	ErrExists    = errors.New("already exists")
	ErrNotFound  = errors.New("there is no such item")
	ErrLocked    = errors.New("the store is locked")
	ErrIntegrity = errors.New("the stored item is damaged, or was moved from another row")
)

const version1 = `
CREATE TABLE master (
	only      INTEGER PRIMARY KEY CHECK (only = 1),
	recipient TEXT NOT NULL,
	wrapped   BLOB,                        -- the identity under a passphrase; else it is in the key file
	locked    INTEGER NOT NULL DEFAULT 0   -- so that a restart does not undo 'lock'
) STRICT;
CREATE TABLE profiles (
	name      TEXT PRIMARY KEY,
	recipient TEXT NOT NULL,
	identity  BLOB NOT NULL                -- encrypted to the master key
) STRICT;
CREATE TABLE items (
	id      TEXT PRIMARY KEY,
	profile TEXT NOT NULL,
	label   TEXT NOT NULL,
	version INTEGER NOT NULL,
	created INTEGER NOT NULL,              -- Unix microseconds
	updated INTEGER NOT NULL,
	payload BLOB NOT NULL,                 -- encrypted to the profile's key
	UNIQUE (profile, label)
) STRICT;
CREATE TABLE removed (                     -- tells a granted item that is gone from one never granted
	id      TEXT PRIMARY KEY,
	profile TEXT NOT NULL,
	label   TEXT NOT NULL
) STRICT;`

// Store is an open store. It starts locked, and is safe for concurrent use.
type Store struct {
	db *sql.DB
	// Dir is the state directory, which its path may no longer lead to.
	Dir *os.Root
	// credential holds a key, as the key file does. It may be nil.
	credential *os.File

	mu       sync.Mutex
	master   *age.X25519Identity
	profiles map[string]*age.X25519Identity
}

// Create makes a store in the existing directory dir. With an empty passphrase
// the master key goes into a key file.
func Create(dir string, passphrase secret.Value) error {
	s, err := open(dir, true)
	if err != nil {
		return err
	}
	defer s.Close()
	// The master row is what makes a store exist, so an attempt that was cut
	// short can simply be repeated.
	return sqlite.Write(s.db, func(tx *sql.Tx) error {
		var n int
		if err := tx.QueryRow(`SELECT count(*) FROM master`).Scan(&n); err != nil {
			return err
		} else if n > 0 {
			return fmt.Errorf("a store %w in %s", ErrExists, dir)
		}
		master, err := age.GenerateX25519Identity()
		if err != nil {
			return err
		}
		var wrapped []byte
		if len(passphrase.Reveal()) > 0 {
			wrapped, err = wrap(master, passphrase)
		} else {
			err = s.createKeyFile(master)
		}
		if err != nil {
			return err
		}
		_, err = tx.Exec(`INSERT INTO master (only, recipient, wrapped) VALUES (1, ?, ?)`, master.Recipient().String(), wrapped)
		return err
	})
}

// Open opens the store in dir.
func Open(dir string) (*Store, error) {
	s, err := open(dir, false)
	if err == nil {
		if _, err = s.Status(); err != nil {
			s.Close()
		}
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, sql.ErrNoRows) {
		return nil, fmt.Errorf("%w in %s", ErrNoStore, dir)
	} else if err != nil {
		return nil, err
	}
	return s, nil
}

func open(dir string, create bool) (*Store, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	db, err := sqlite.Open(filepath.Join(dir, DatabaseFile), create, version1)
	if err != nil {
		root.Close()
		return nil, err
	}
	s := &Store{db: db, Dir: root}
	s.credential, err = openCredential()
	if err == nil {
		// Otherwise a removed value would stay in the file's free pages.
		_, err = db.Exec(`PRAGMA secure_delete = ON`)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close forgets the keys and closes the files.
func (s *Store) Close() error {
	s.Lock()
	s.credential.Close()
	return errors.Join(s.db.Close(), s.Dir.Close())
}

// Status is how a store is kept.
type Status struct {
	Passphrase bool // the master key needs one
	KeepLocked bool // the operator locked it, and has not unlocked it since
}

// Status reads how s is kept.
func (s *Store) Status() (st Status, err error) {
	err = s.db.QueryRow(`SELECT wrapped IS NOT NULL, locked FROM master`).Scan(&st.Passphrase, &st.KeepLocked)
	return st, err
}

// KeepLocked records whether daemons must refuse to use the store.
func (s *Store) KeepLocked(locked bool) error {
	_, err := s.db.Exec(`UPDATE master SET locked = ?`, locked)
	return err
}
