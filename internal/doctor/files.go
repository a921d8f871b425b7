package doctor

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/policyfs"
)

// writable returns a place where a could change what path is or holds, or "".
func (a Account) writable(path string) string {
	return policyfs.Writer{UID: a.UID, Groups: slices.Collect(maps.Keys(a.Groups))}.Reaches(path)
}

func checkFiles(l home.Layout, setup policyfs.Setup) []Finding {
	c := check{name: "files"}
	const others, othersWrite = 0o077, 0o022
	state, _ := os.ReadDir(l.State)
	c.owned(l.State, setup.Keeper.UID, others)
	for _, e := range state {
		// The keeper's account picks these, so no cure may have root follow or paste one.
		if e.Type()&fs.ModeSymlink != 0 || strings.Trim(e.Name(), "abcdefghijklmnopqrstuvwxyz0123456789.-") != "" {
			c.add(Fail, "find out who put it there, and remove it", "%s holds %q, a link or a name that is not the store's", l.State, e.Name())
			continue
		}
		c.owned(filepath.Join(l.State, e.Name()), setup.Keeper.UID, others)
	}
	self, dropIns := os.Geteuid(), filepath.Join(l.Policy, policyfs.DropIns)
	paths := []string{l.Policy, filepath.Join(l.Policy, policyfs.MainFile), dropIns, filepath.Dir(l.Socket)}
	policies, _ := os.ReadDir(dropIns)
	for _, e := range policies {
		paths = append(paths, filepath.Join(dropIns, e.Name()))
	}
	// Whoever can write the socket's directory can pose as the daemon.
	for _, path := range slices.Compact(slices.Sorted(slices.Values(paths))) {
		c.owned(path, self, othersWrite)
	}
	// A root daemon's socket is open to all: the keeper goes by the caller's uid.
	if setup.Only == nil {
		c.owned(l.Socket, self, 0)
	} else {
		c.owned(l.Socket, self, others)
	}
	return c.orOK("the store, its key, the policy and the socket have the right owners and modes")
}

// owned checks that path, if it exists, is uid's and has none of the bits forbidden.
func (c *check) owned(path string, uid int, forbidden fs.FileMode) {
	info, err := os.Stat(path)
	if err != nil {
		return
	}
	if owner := account.Owner(info).UID; owner != uid {
		c.add(Fail, fmt.Sprintf("run 'chown %d %s'", uid, path), "%s belongs to uid %d", path, owner)
	}
	if mode := info.Mode().Perm(); mode&forbidden != 0 {
		c.add(Fail, fmt.Sprintf("run 'chmod %o %s'", mode&^forbidden, path), "%s has mode %o", path, mode)
	}
}

// checkBinary matters because root runs the binary, and the daemon runs it again
// for each sandbox.
func checkBinary(a Account) []Finding {
	c := check{name: "binary", subject: a.Name}
	if self, err := os.Executable(); err == nil {
		if at := a.writable(self); at != "" {
			c.add(Fail, "install it where only root writes, as the package and 'make install' do", "can replace %s, at %s", self, at)
		}
	}
	return c.findings
}
