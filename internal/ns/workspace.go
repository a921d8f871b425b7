package ns

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/policy"
)

// A workspace is an agent's directory on its way into one sandbox. The agent
// can change anything in it at any time, its own name included, so it is opened
// once and nothing inside is reached through a link.
type workspace struct {
	*tree
	dir        *os.File
	attributes unix.MountAttr
	layers     int
	privileged bool
}

func (b *builder) mountWorkspace(t *tree, s spec) error {
	dir, err := openPath(s.agent.Workspace)
	if err != nil {
		return &Error{Public: "the agent's workspace cannot be opened; create it", Detail: err.Error()}
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	owner := account.Owner(info)
	if !info.IsDir() || b.privileged && !b.private && owner.UID != s.agent.UID {
		return &Error{Public: "the agent's workspace must be a directory that the agent's account owns"}
	}
	t.stamps = append(t.stamps, newStamp(s.agent.Workspace, info, false))
	w := &workspace{tree: t, dir: dir, privileged: b.privileged, attributes: unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV}}
	if b.privileged {
		if !b.private {
			owner = s.agent.ID
		}
		namespace, err := b.idmaps.get(owner, t.uid)
		if err != nil {
			return err
		}
		defer namespace.Close()
		w.attributes.Attr_set |= unix.MOUNT_ATTR_IDMAP
		w.attributes.Userns_fd = uint64(namespace.Fd())
	}
	at := t.mountPoint(s.agent.Workspace)
	if real := s.agent.RealWorkspace; real != s.agent.Workspace && at != t.root+real && t.err == nil {
		// Only a convenience for arguments that name the real path.
		if parent := t.mountPoint(filepath.Dir(real)); t.err == nil {
			_ = os.Symlink(s.agent.Workspace, filepath.Join(parent, filepath.Base(real)))
		}
		t.err = nil
	}
	if t.err != nil {
		return t.err
	}
	if s.Keeps {
		real, err := clone(dir, !b.privileged, w.attributes)
		if err != nil {
			return w.explain(err)
		}
		t.forInit = append(t.forInit, real)
	}
	if err := w.mount(dir, at, s.Workspace); err != nil {
		return w.explain(err)
	}
	if b.privileged {
		return w.mountBeneath(at, s.Workspace)
	}
	return nil
}

func (w *workspace) explain(err error) error {
	switch {
	case !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EPERM):
		return err
	case w.privileged:
		return &Error{
			Public: "the workspace's file system cannot be mapped into a sandbox; put it on ext4, XFS or Btrfs, and use Linux 5.19 or later",
			Detail: err.Error(),
		}
	}
	return &Error{
		Public: "in single-user mode a scratch workspace cannot have a mount beneath it; unmount that, or run the daemon with sudo",
		Detail: err.Error(),
	}
}

func (w *workspace) mount(source *os.File, at string, mode policy.Workspace) error {
	// Without root, the kernel copies a mount only with those beneath it.
	mount, err := clone(source, !w.privileged && mode == policy.Write, w.attributes)
	if err != nil {
		return err
	}
	if mode == policy.Write {
		return attach(mount, at)
	}
	// The first layer's upper directory has the name that init looks for.
	suffix := ""
	if w.layers++; w.layers > 1 {
		suffix = strconv.Itoa(w.layers)
	}
	lower, upper, work := filepath.Join(w.tree.dir, "lower"+suffix), filepath.Join(w.tree.dir, upperDir+suffix), filepath.Join(w.tree.dir, "work"+suffix)
	for _, dir := range []string{lower, upper, work} {
		w.mkdir(dir, 0o755)
	}
	if err := errors.Join(w.err, attach(mount, lower)); err != nil {
		return err
	}
	// Without redirect_dir, renaming a directory fails with EXDEV. Only root may ask for it.
	options := "userxattr"
	if w.privileged {
		options = "redirect_dir=on,metacopy=off"
	}
	options += fmt.Sprintf(",index=off,xino=off,lowerdir=%s,upperdir=%s,workdir=%s", lower, upper, work)
	return os.NewSyscallError("mount overlay", unix.Mount("workspace", at, "overlay", inert, options))
}

// mountBeneath repeats the mounts inside the workspace, which an overlay does
// not see. One that cannot be mapped, such as FUSE, shows as what it covers.
func (w *workspace) mountBeneath(at string, mode policy.Workspace) error {
	real, err := os.Readlink(fdPath(w.dir))
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(real))
	if err != nil {
		return err
	}
	var names []string
	for _, m := range mounts {
		if name, err := filepath.Rel(real, m.Mountpoint); err == nil && name != "." {
			names = append(names, name)
		}
	}
	inside, err := openPath(at)
	if err != nil {
		return err
	}
	defer inside.Close()
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		source, sourceErr := openBeneath(w.dir, name, unix.O_PATH|unix.O_DIRECTORY, 0)
		target, targetErr := openBeneath(inside, name, unix.O_PATH|unix.O_DIRECTORY, 0)
		if sourceErr == nil && targetErr == nil {
			_ = w.mount(source, fdPath(target), mode)
		}
		source.Close()
		target.Close()
	}
	return nil
}
