// Package backup writes and restores copies of a state directory.
//
// A backup is a tar file encrypted with age, so "age -d | tar -x" opens it too.
// It holds items.db, audit.db and, unless the store has a passphrase, key.
package backup

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"filippo.io/age"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

// Work in progress stays in the state directory, which only its owner can read.
// The key is never among it.
const scratchPrefix = "scratch-"

// Sweep removes what an interrupted backup or restore left in dir.
func Sweep(dir *os.Root) error {
	entries, err := fs.ReadDir(dir.FS(), ".")
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), scratchPrefix) {
			err = errors.Join(err, dir.RemoveAll(e.Name()))
		}
	}
	return err
}

// A Snapshot is a state directory as it was at one moment.
type Snapshot struct {
	key   secret.Value
	files []*os.File // already unlinked
}

// Take copies the store and the log, which others may be using. The log comes
// second, so that it tells of every change that the store shows.
func Take(s *store.Store, log *audit.Log) (snap Snapshot, err error) {
	status, err := s.Status()
	if err == nil && !status.Passphrase {
		snap.key, err = s.FileKey()
	}
	if err != nil {
		return snap, err
	}
	scratch, err := os.MkdirTemp(s.Dir.Name(), scratchPrefix)
	if err != nil {
		return snap, err
	}
	defer os.RemoveAll(scratch)
	items, rows := filepath.Join(scratch, store.DatabaseFile), filepath.Join(scratch, audit.DatabaseFile)
	if err := errors.Join(s.Snapshot(items), log.Snapshot(rows)); err != nil {
		return snap, err
	}
	// A rekey may have come between the key and the database.
	copied, err := openWith(scratch, snap.key, nil)
	if err != nil {
		return snap, err
	}
	if err := copied.Close(); err != nil {
		return snap, err
	}
	for _, path := range []string{items, rows} {
		f, err := os.Open(path)
		if err != nil {
			return snap, err
		}
		snap.files = append(snap.files, f)
	}
	return snap, nil
}

// openWith opens the store in dir and proves that its key is at hand: fileKey,
// or the passphrase from ask unless that is nil.
func openWith(dir string, fileKey secret.Value, ask func() (secret.Value, error)) (*store.Store, error) {
	s, err := store.Open(dir)
	if err != nil {
		return nil, err
	}
	status, err := s.Status()
	if err == nil && !status.Passphrase {
		err = s.Unlock(fileKey)
	} else if err == nil && ask != nil {
		var passphrase, key secret.Value
		if passphrase, err = ask(); err == nil {
			key, err = s.PassphraseKey(passphrase)
		}
		passphrase.Wipe()
		key.Wipe()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close wipes the key and frees the copies.
func (snap Snapshot) Close() {
	snap.key.Wipe()
	for _, f := range snap.files {
		f.Close()
	}
}

// Encrypt writes the backup.
func (snap Snapshot) Encrypt(w io.Writer, to []age.Recipient) error {
	sealed, err := age.Encrypt(w, to...)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(sealed)
	add := func(name string, size int64, r io.Reader) error {
		err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: size, ModTime: time.Now()})
		if err == nil {
			_, err = io.Copy(archive, r)
		}
		return err
	}
	for _, f := range snap.files {
		info, err := f.Stat()
		if err == nil {
			err = add(info.Name(), info.Size(), f)
		}
		if err != nil {
			return err
		}
	}
	if key := snap.key.Reveal(); len(key) > 0 {
		if err := add(store.KeyFile, int64(len(key)), bytes.NewReader(key)); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), sealed.Close())
}
