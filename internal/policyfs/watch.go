package policyfs

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// A Watch tells whether anything that one Load read has changed since. The
// kernel queues the event before the writer's system call returns, so one poll
// at the start of a call is exact, however many files there are.
type Watch struct{ *os.File }

const (
	entriesChange  = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_ATTRIB | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
	contentChanges = unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
)

// NewWatch returns a watch to pass to Load.
func NewWatch() (*Watch, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("cannot watch the policy; raise fs.inotify.max_user_instances: %w", err)
	}
	return &Watch{os.NewFile(uintptr(fd), "inotify")}, nil
}

func (w *Watch) add(path string, events uint32) error {
	if w == nil {
		return nil
	}
	// What is missing will show up in the watch on its directory.
	if _, err := unix.InotifyAddWatch(int(w.Fd()), path, events); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("cannot watch it for changes: %w", err)
	}
	return nil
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
