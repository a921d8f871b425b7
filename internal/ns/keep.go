package ns

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/secret"
)

// keep copies files out of the scratch workspace. Init is the only process left
// by now, so nothing changes them between the check and the copy.
//
// It looks only at what the command wrote. Were the agent's own files checked
// too, planting a guess would tell the agent whether the guess was right.
func (p *initProcess) keep(c *Command) Trouble {
	var values []secret.Value
	for _, value := range c.Withhold {
		values = append(values, secret.New(value))
	}
	masker := mask.New(values...)
	written, err := fs.Sub(p.tmpfs.FS(), upperDir)
	if err != nil || p.workspace == nil {
		return KeepFailed
	}
	modes, total, found := map[string]fs.FileMode{}, int64(0), false
	err = fs.WalkDir(written, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || !matchesEach(c.Keep, name) {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		// A sparse file takes no scratch space, and would take all of the disk.
		if total += info.Size(); total > p.MaxKept {
			return unix.EFBIG
		}
		modes[name] = info.Mode().Perm() & 0o755
		check := masker.Writer(io.Discard)
		err = errors.Join(copyFrom(written, name, check), check.Close())
		found = found || check.Found() || masker.Contains([]byte(name))
		return err
	})
	if err != nil {
		return KeepFailed
	} else if found {
		return KeepWithheld
	}
	for name, mode := range modes {
		if p.keepFile(written, name, mode) != nil {
			return KeepFailed
		}
	}
	return NoTrouble
}

func matchesEach(sets [][]string, name string) bool {
	return !slices.ContainsFunc(sets, func(globs []string) bool {
		return !slices.ContainsFunc(globs, func(glob string) bool { return pattern.Glob(glob, name) })
	})
}

func copyFrom(from fs.FS, name string, to io.Writer) error {
	f, err := from.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(to, f)
	return err
}

// keepFile writes a new file and renames it into place, so that whatever the
// agent put under that name, a link or a FIFO, is replaced and never opened.
func (p *initProcess) keepFile(from fs.FS, name string, mode fs.FileMode) error {
	dir := p.workspace
	for part := range strings.SplitSeq(path.Dir(name), "/") {
		if err := unix.Mkdirat(int(dir.Fd()), part, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		var err error
		if dir, err = openBeneath(dir, part, unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
			return err
		}
		defer dir.Close()
	}
	temporary := ".abadge-" + rand.Text()
	f, err := openBeneath(dir, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, uint32(mode))
	if err != nil {
		return err
	}
	if err = errors.Join(copyFrom(from, name, f), f.Close()); err == nil {
		err = unix.Renameat(int(dir.Fd()), temporary, int(dir.Fd()), path.Base(name))
	}
	if err != nil {
		_ = unix.Unlinkat(int(dir.Fd()), temporary, 0)
	}
	return err
}
