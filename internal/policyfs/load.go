// Package policyfs reads a policy from disk, notices when it changes, and checks
// what it names against the host: accounts, and who can write where.
package policyfs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/policy"
)

// The policy's files in its directory.
const (
	MainFile = "policy.toml"
	DropIns  = "policy.d"
)

// Setup says where a policy is and whom it is for.
type Setup struct {
	Dir   string // holds MainFile and DropIns
	State string // the store's directory
	// Keeper is the account that holds the secrets.
	Keeper account.ID
	// Only, in single-user mode, is the one account that may be an agent.
	Only *account.ID
	// A private daemon has Fixed and Caller in place of Dir and State.
	Fixed  *policy.File
	Caller *policy.Caller
}

// Snapshot is a policy that passed every check, in a form that another process
// can use without access to the files.
type Snapshot struct {
	Files []policy.File
	Host  policy.Host
}

// Compile rebuilds the policy that s was taken from.
func (s Snapshot) Compile(caller *policy.Caller) (*policy.Policy, error) {
	p, err := policy.Parse(s.Files, caller)
	if err == nil {
		p.Bind(s.Host)
	}
	return p, err
}

// Load reads and checks the policy. watch may be nil. An error is a
// policy.Problems.
func Load(setup Setup, watch *Watch) (*policy.Policy, Snapshot, error) {
	files, err := setup.read(watch)
	if err != nil {
		return nil, Snapshot{}, err
	}
	return Check(setup, files)
}

// Check is Load for files that are already in memory.
func Check(setup Setup, files []policy.File) (*policy.Policy, Snapshot, error) {
	p, err := policy.Parse(files, setup.Caller)
	if err != nil {
		return nil, Snapshot{}, err
	}
	host, problems := inspect(setup, p, files)
	if len(problems) > 0 {
		return nil, Snapshot{}, problems
	}
	p.Bind(host)
	return p, Snapshot{files, host}, nil
}

// Files returns the policy's files, unchecked, with the main one first.
func (s Setup) Files() ([]policy.File, error) { return s.read(nil) }

func (s Setup) read(watch *Watch) ([]policy.File, error) {
	if s.Fixed != nil {
		return []policy.File{*s.Fixed}, nil
	}
	// Each watch comes before its read, so that no change falls between the two.
	dropIns := filepath.Join(s.Dir, DropIns)
	watch.add(s.Dir, entriesChange)
	watch.add(dropIns, entriesChange)
	paths := []string{filepath.Join(s.Dir, MainFile)}
	entries, err := os.ReadDir(dropIns)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, unreadable(dropIns, err)
	}
	for _, e := range entries {
		// Editors keep locks and swap files under names that start with a dot.
		if strings.HasSuffix(e.Name(), ".toml") && !strings.HasPrefix(e.Name(), ".") {
			paths = append(paths, filepath.Join(dropIns, e.Name()))
		}
	}
	var files []policy.File
	total := 0
	for _, path := range paths {
		watch.add(path, contentChanges)
		f, err := OpenRegular(path)
		if err != nil {
			return nil, unreadable(path, err)
		}
		file, err := Read(path, f)
		f.Close()
		if total += len(file.Data); err == nil && total > MaxTotal {
			err = errors.New("the policy's files together are larger than the limit of 64 MiB")
		}
		if err != nil {
			return nil, unreadable(path, err)
		}
		files = append(files, file)
	}
	return files, nil
}

// MaxTotal bounds all files of one policy together.
const MaxTotal = 64 << 20

// Read takes one policy file from r, stopping just past the size limit.
func Read(path string, r io.Reader) (policy.File, error) {
	data, err := io.ReadAll(io.LimitReader(r, policy.MaxFileSize+1))
	return policy.File{Path: path, Data: data}, err
}

// OpenRegular opens path for reading, without ever waiting on a FIFO.
func OpenRegular(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		f.Close()
		return nil, &fs.PathError{Op: "open", Path: path, Err: errors.New("not a regular file")}
	}
	return f, nil
}

func unreadable(path string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return policy.Problems{{Place: policy.Place{File: path}, Message: fmt.Sprint(err)}}
}
