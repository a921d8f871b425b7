package ns

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// The launcher assembles each sandbox's tree in a mount namespace of its own,
// on a tmpfs laid over a directory that every host has and no policy can name.
// So no crash can leave a mount, a mount point or a state file on the host.
const (
	stageDir   = "/sys/kernel"
	stateDir   = stageDir + "/state"
	cgroupRoot = "/sys/fs/cgroup"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV

func prepareStage() error {
	// Mounts that the host makes later still arrive, and ours never leave.
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return noNamespaces(os.NewSyscallError("mount", err))
	}
	if err := unix.Mount("proc", "/proc", "proc", inert|unix.MS_NOEXEC, ""); err != nil {
		return &Error{
			Public: "cannot mount a fresh /proc, as happens when parts of /proc are masked; " + containerCure,
			Detail: err.Error(),
		}
	}
	err := unix.MountSetattr(unix.AT_FDCWD, cgroupRoot, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	// EINVAL means that nothing is mounted there.
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return noNamespaces(os.NewSyscallError("mount_setattr", err))
	}
	if err := unix.Mount("stage", stageDir, "tmpfs", inert, "mode=0711"); err != nil {
		return fmt.Errorf("mount on %s, which needs sysfs: %w", stageDir, err)
	}
	return nil
}

// hasNoSwap reports whether a tmpfs can be kept out of swap, which takes
// Linux 6.4 and the host's root.
func hasNoSwap() bool {
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.FsconfigSetFlag(fd, "noswap") == nil
}

// clone returns an unattached copy of the mount at f, with attributes added.
func clone(f *os.File, recursive bool, attributes unix.MountAttr) (*os.File, error) {
	flags := uint(unix.AT_EMPTY_PATH)
	if recursive {
		flags |= unix.AT_RECURSIVE
	}
	fd, err := unix.OpenTree(int(f.Fd()), "", flags|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, &os.PathError{Op: "open_tree", Path: f.Name(), Err: err}
	}
	attributes.Attr_set |= unix.MOUNT_ATTR_NOSUID
	attributes.Propagation = unix.MS_PRIVATE
	if err := unix.MountSetattr(fd, "", flags, &attributes); err != nil {
		unix.Close(fd)
		return nil, &os.PathError{Op: "mount_setattr", Path: f.Name(), Err: err}
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// attach mounts what clone returned at target, and closes it.
func attach(mount *os.File, target string) error {
	defer mount.Close()
	err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
	if err != nil {
		return &os.PathError{Op: "move_mount", Path: target, Err: err}
	}
	return nil
}

func openPath(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// openBeneath opens name inside dir through no symbolic link at all.
func openBeneath(dir *os.File, name string, flags int, mode uint32) (*os.File, error) {
	fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC), Mode: uint64(mode), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return nil, &os.PathError{Op: "openat2", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// A stamp notes what a host path was when a sandbox was built from it. A pooled
// sandbox would go on showing a directory that has since been replaced.
type stamp struct {
	path     string
	dev, ino uint64
	owner    uint32
	mode     uint32
	changed  int64 // zero where the sandbox sees changes inside anyway
}

func newStamp(path string, info os.FileInfo, contents bool) stamp {
	stat := info.Sys().(*syscall.Stat_t)
	s := stamp{path: path, dev: stat.Dev, ino: stat.Ino, owner: stat.Uid, mode: stat.Mode}
	if contents {
		s.changed = stat.Ctim.Nano()
	}
	return s
}

func unchanged(stamps []stamp) bool {
	for _, s := range stamps {
		if info, err := os.Stat(s.path); err != nil || newStamp(s.path, info, s.changed != 0) != s {
			return false
		}
	}
	return true
}
