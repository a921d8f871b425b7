package policyfs

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
)

// A node is one file or directory that resolving a path depends on.
type node struct {
	path string
	account.ID
	mode fs.FileMode
	// passed means that the path goes on through an existing entry of this
	// directory. If it is sticky, only that entry's owner can replace it.
	passed bool
}

func newNode(path string, info fs.FileInfo) node {
	n := node{path: path, ID: account.Owner(info), mode: info.Mode()}
	// With an ACL the group bits are its mask, and anybody may be named in it.
	if n.mode&0o020 != 0 && n.mode&fs.ModeSymlink == 0 {
		if size, _ := unix.Lgetxattr(path, "system.posix_acl_access", nil); size > 0 {
			n.mode |= 0o002
		}
	}
	return n
}

// A Writer is an account whose reach is in question.
type Writer struct {
	UID    int
	Groups []int
}

func (w Writer) canChange(n node) bool {
	sticky := n.passed && n.mode&fs.ModeSticky != 0
	switch {
	case n.UID == w.UID:
		return true
	case n.mode&fs.ModeSymlink != 0 || sticky:
		return false
	}
	return n.mode&0o002 != 0 || n.mode&0o020 != 0 && slices.Contains(w.Groups, n.GID)
}

// first returns the path of the first of nodes that w can change, or "".
func (w Writer) first(nodes []node) string {
	if i := slices.IndexFunc(nodes, w.canChange); i >= 0 {
		return nodes[i].path
	}
	return ""
}

// Reaches returns a place where w could change what path is or holds, or "".
func (w Writer) Reaches(path string) string { return w.first(trail(path)) }

// Redirects is Reaches for a path whose last directory is w's own.
func (w Writer) Redirects(path string) bool {
	nodes := trail(path)
	return len(nodes) > 0 && w.first(nodes[:len(nodes)-1]) != ""
}

// trail lists every directory and link on the way to path, as the kernel would
// resolve it, and then path itself. It ends early at what does not exist.
func trail(path string) (nodes []node) {
	at, links := "/", 0
	todo := strings.Split(path, "/")
	for {
		info, err := os.Lstat(at)
		if err != nil {
			return nodes
		}
		here := newNode(at, info)
		for len(todo) > 0 && (todo[0] == "" || todo[0] == ".") {
			todo = todo[1:]
		}
		if len(todo) == 0 {
			return append(nodes, here)
		}
		next := filepath.Join(at, todo[0])
		info, err = os.Lstat(next)
		here.passed = err == nil
		nodes, todo = append(nodes, here), todo[1:]
		if err != nil {
			return nodes
		}
		target, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		nodes = append(nodes, newNode(next, info))
		if links++; links > 40 {
			return nodes
		}
		if filepath.IsAbs(target) {
			at = "/"
		}
		todo = append(strings.Split(target, "/"), todo...)
	}
}

// looseEnds lists what in the tree dir some account other than root may be able
// to change: one example for each combination of owner and mode.
func looseEnds(dir string) (nodes []node) {
	seen := map[node]bool{}
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type()&fs.ModeSymlink != 0 {
			return nil //nolint:nilerr // What root cannot read, no sandbox can.
		}
		if info, err := entry.Info(); err == nil {
			n := newNode(path, info)
			if kind := (node{ID: n.ID, mode: n.mode}); !seen[kind] && (n.UID != 0 || n.mode&0o022 != 0) {
				seen[kind], nodes = true, append(nodes, n)
			}
		}
		return nil
	})
	return nodes
}

// resolved returns path without symbolic links, as far as it exists.
func resolved(path string) string {
	if real, err := filepath.EvalSymlinks(path); err == nil || path == "/" || path == "." {
		return real
	}
	return filepath.Join(resolved(filepath.Dir(path)), filepath.Base(path))
}
