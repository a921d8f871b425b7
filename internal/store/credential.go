package store

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"abadge-sandbox/internal/secret"
)

// Credential names the systemd credential that may stand in for the key file.
const Credential = "abadge-sandbox.key"

// openCredential returns nil if the service manager passed none. The file is
// root's, so it has to be opened with the store and read later.
func openCredential() (*os.File, error) {
	dir := os.Getenv("CREDENTIALS_DIRECTORY")
	if dir == "" {
		return nil, nil
	}
	f, err := os.Open(filepath.Join(dir, Credential))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return f, err
}

// credentialText reads as the credential on a line of its own, or as nothing.
func (s *Store) credentialText() io.Reader {
	if s.credential == nil {
		return strings.NewReader("")
	}
	return io.MultiReader(strings.NewReader("\n"), io.NewSectionReader(s.credential, 0, secret.MaxSize))
}
