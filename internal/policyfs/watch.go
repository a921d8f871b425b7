package policyfs

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A Watch tells whether anything that one Load read has changed since. The
// kernel queues the event before the writer's system call returns, so one poll
// at the start of a call is exact, however many files there are.
type Watch struct {
	*os.File
	// Blind means that something could not be watched, so Changed cannot be trusted.
	Blind bool

	added map[string]bool
}

const (
	replaced       = unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
	contentChanges = replaced | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB
	// Not IN_ATTRIB: the socket may lie there too, and anyone may touch it.
	entriesChange = replaced | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE
)

// NewWatch returns a watch to pass to Load.
func NewWatch() *Watch {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return &Watch{Blind: true}
	}
	return &Watch{File: os.NewFile(uintptr(fd), "inotify"), added: map[string]bool{}}
}

// add watches path, and every link and directory that leads to it: a release is
// often switched by pointing a link elsewhere.
func (w *Watch) add(path string, events uint32) {
	if w == nil || w.Blind {
		return
	}
	watch := func(path string, events uint32) {
		_, err := unix.InotifyAddWatch(int(w.Fd()), path, events|unix.IN_MASK_ADD)
		// What is missing shows up in the watch on the last directory that is there.
		// A directory that the daemon may pass but not read is not its operator's to rename.
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EACCES) {
			w.Blind = true
		}
	}
	// The way may change before its watches are in place, so it is traced until it stands still.
	var watched []node
	for nodes := trail(path); !slices.Equal(nodes, watched); watched, nodes = nodes, trail(path) {
		for _, n := range nodes {
			if !w.added[n.path] && n.mode&fs.ModeSymlink != 0 {
				watch(n.path, replaced|unix.IN_ATTRIB|unix.IN_DONT_FOLLOW)
			} else if !w.added[n.path] {
				watch(n.path, replaced)
			}
			w.added[n.path] = true
		}
		if len(nodes) > 0 && !exists(path) {
			watch(nodes[len(nodes)-1].path, entriesChange)
		}
	}
	watch(path, events)
}

// Changed reports whether there was a change. In doubt, there was.
func (w *Watch) Changed() bool {
	changed := true
	if raw, err := w.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { changed = pending(fd) })
	}
	return changed
}

// Wait returns at the first change, or when w is closed.
func (w *Watch) Wait() {
	if raw, err := w.SyscallConn(); err == nil {
		_ = raw.Read(pending)
	}
}

// pending leaves the events in the queue, so that the answer stays yes.
func pending(fd uintptr) bool {
	n, err := unix.IoctlGetInt(int(fd), unix.TIOCINQ)
	return err != nil || n > 0
}
