package ns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/policy"
)

const hostname = "sandbox"

// CABundle is where a sandbox has the host's trusted certificates.
const CABundle = "/etc/ssl/certs/ca-certificates.crt"

// Inside a sandbox's tmpfs.
const (
	rootDir  = "root"
	upperDir = "upper" // what the command wrote to a scratch workspace
)

var generatedFiles = [][2]string{
	{"/etc/passwd", "sandbox:x:0:0::" + policy.Home + ":/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n"},
	{"/etc/group", "sandbox:x:0:\nnogroup:x:65534:\n"},
	{"/etc/hostname", hostname + "\n"},
	{"/etc/hosts", "127.0.0.1 localhost " + hostname + "\n::1 localhost\n"},
	{"/etc/resolv.conf", "nameserver 127.0.0.53\n"},
	{"/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"},
}

// hostEtc is what programs need of the host's /etc, and holds no credential.
var hostEtc = []string{
	"alternatives", "ld.so.cache", "localtime", "os-release", "protocols", "services",
	"ssl/openssl.cnf", "pki/tls/openssl.cnf", "crypto-policies", "java", "java-*",
}

// hostBundles are where distributions keep their trusted certificates.
var hostBundles = []string{CABundle, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}

// A tree is one sandbox's file system while the launcher assembles it. All that
// is not the host's lies on one tmpfs, whose size is the scratch cap.
type tree struct {
	dir, root string
	writable  string // root, by a mount that is never made read-only
	uid       int
	stamps    []stamp
	forInit   []*os.File
	err       error // the first; later steps then do nothing
}

func (b *builder) stage(name string, s spec, uid int) (*tree, error) {
	dir := filepath.Join(stageDir, name)
	t := &tree{dir: dir, root: filepath.Join(dir, rootDir), uid: uid}
	options := fmt.Sprintf("size=%d,mode=0700,uid=%d,gid=%d", s.Scratch, uid, uid)
	if b.noSwap {
		options += ",noswap"
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return t, err
	}
	if err := unix.Mount("sandbox", dir, "tmpfs", inert, options); err != nil {
		return t, os.NewSyscallError("mount", err)
	}
	// Through this copy, which has none of the mounts to come, init writes files
	// that the command sees read-only.
	top, err := openPath(dir)
	if err != nil {
		return t, err
	}
	defer top.Close()
	writable, err := clone(top, false, unix.MountAttr{})
	if err != nil {
		return t, err
	}
	t.forInit, t.writable = append(t.forInit, writable), filepath.Join(fdPath(writable), rootDir)
	t.mkdir(t.root, 0o755)
	t.remount("/")
	t.system()
	t.etc()
	t.dev()
	t.mkdir(t.root+"/proc", 0o555)
	t.mkdir(t.root+policy.SecretsDir, 0o700)
	for _, own := range []string{"/tmp", "/dev/shm", policy.Home} {
		t.mkdir(t.root+own, 0o700)
		t.remount(own)
	}
	t.shared(s.agent)
	if t.err == nil && s.Workspace != policy.NoWorkspace {
		t.err = b.mountWorkspace(t, s)
	}
	t.do(func() error {
		return os.NewSyscallError("mount_setattr", unix.MountSetattr(unix.AT_FDCWD, t.root, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
	})
	return t, t.err
}

func (t *tree) unstage() {
	link.Close(t.forInit)
	// Whatever fails here is in the launcher's own namespace, and goes with it.
	_ = unix.Unmount(t.dir, unix.MNT_DETACH)
	_ = os.Remove(t.dir)
}

func (t *tree) do(step func() error) {
	if t.err == nil {
		t.err = step()
	}
}

func (t *tree) own(path string) { t.do(func() error { return os.Lchown(path, t.uid, t.uid) }) }

func (t *tree) mkdir(path string, mode fs.FileMode) {
	if _, err := os.Lstat(path); t.err != nil || err == nil {
		return
	}
	t.mkdir(filepath.Dir(path), 0o755)
	t.do(func() error { return os.Mkdir(path, mode) })
	t.own(path)
}

func (t *tree) write(path string, data []byte) {
	t.mkdir(filepath.Dir(t.root+path), 0o755)
	// Another sandbox's fork can hold a copy of this descriptor for a while, and a
	// mount with a file open for writing cannot be made read-only.
	t.do(func() error { return os.WriteFile(t.writable+path, data, 0o644) })
	t.own(t.root + path)
}

func (t *tree) symlink(target, path string) {
	t.mkdir(filepath.Dir(t.root+path), 0o755)
	t.do(func() error { return os.Symlink(target, t.root+path) })
}

// remount makes path a mount of its own, which stays writable when the root is not.
func (t *tree) remount(path string) {
	t.do(func() error { return unix.Mount(t.root+path, t.root+path, "", unix.MS_BIND, "") })
}

// mountPoint makes the directory that path leads to inside the sandbox, and
// returns where that is for the launcher.
func (t *tree) mountPoint(path string) (at string) {
	t.do(func() (err error) {
		at, err = securejoin.SecureJoin(t.root, path)
		return err
	})
	t.mkdir(at, 0o755)
	return at
}

// show mounts the host's path read-only at the same place, if the host has it,
// and returns what it was.
func (t *tree) show(path string, attributes uint64) (info fs.FileInfo) {
	t.do(func() error {
		source, err := openPath(path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		defer source.Close()
		if info, err = source.Stat(); err != nil {
			return err
		}
		at := t.root + path
		if info.IsDir() {
			at = t.mountPoint(path)
		} else {
			t.write(path, nil)
		}
		if t.err != nil {
			return t.err
		}
		// Recursive, or the mounts beneath it would stay writable.
		mount, err := clone(source, true, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY | attributes})
		if err != nil {
			return err
		}
		return attach(mount, at)
	})
	return info
}

func (t *tree) system() {
	for _, dir := range policy.SystemDirs {
		if target, err := os.Readlink(dir); err == nil {
			t.symlink(target, dir)
		} else {
			t.show(dir, unix.MOUNT_ATTR_NODEV)
		}
	}
}

func (t *tree) etc() {
	// Files in /etc are replaced by renaming, which shows in the directory.
	if info, err := os.Stat("/etc"); err == nil {
		t.stamps = append(t.stamps, newStamp("/etc", info, true))
	}
	for _, file := range generatedFiles {
		t.write(file[0], []byte(file[1]))
	}
	for _, glob := range hostEtc {
		paths, _ := filepath.Glob("/etc/" + glob)
		for _, path := range paths {
			t.show(path, unix.MOUNT_ATTR_NODEV)
		}
	}
	// A copy, so that init can append the keeper's authority to it.
	var bundle []byte
	for _, path := range hostBundles {
		if info, err := os.Stat(path); err == nil {
			t.stamps = append(t.stamps, newStamp(path, info, true))
			t.do(func() (err error) {
				bundle, err = os.ReadFile(path)
				return err
			})
			break
		}
	}
	t.write(CABundle, bundle)
	for _, other := range hostBundles[1:] {
		t.symlink(CABundle, other)
	}
}

func (t *tree) dev() {
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		t.show("/dev/"+name, unix.MOUNT_ATTR_NOEXEC)
	}
	t.symlink("/proc/self/fd", "/dev/fd")
	for fd, name := range []string{"stdin", "stdout", "stderr"} {
		t.symlink(fmt.Sprint("/proc/self/fd/", fd), "/dev/"+name)
	}
}

// shared shows the agent's read and path directories, outermost first.
func (t *tree) shared(a *policy.Agent) {
	shown := append(slices.Clone(policy.SystemDirs), a.Workspace, a.RealWorkspace)
	for _, dir := range slices.Sorted(slices.Values(slices.Concat(a.Read, a.Path))) {
		if slices.ContainsFunc(shown, func(outer string) bool { return policy.Within(dir, outer) }) {
			continue
		}
		if info := t.show(dir, unix.MOUNT_ATTR_NODEV); info != nil {
			t.stamps, shown = append(t.stamps, newStamp(dir, info, false)), append(shown, dir)
		}
	}
}
