package ns

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/link"
)

// A cgroupSet is one daemon's directory, beneath its own cgroup, in each
// hierarchy that caps sandboxes: memory and pids on v1, the only one on v2.
//
// libcontainer's manager is not used for this. It joins every v1 hierarchy, and
// on v2 it writes to cgroups above the daemon's, which are not the daemon's.
type cgroupSet struct {
	name string
	v2   bool
	dirs []*os.File // each holds a lock that shows that its daemon lives
}

const (
	cgroupPrefix = "abadge-sandbox."
	// On v2 a cgroup holds processes or controls its children, never both.
	cgroupLeaf = "abadge-sandbox-daemon"
)

func (c cgroupSet) usable() bool { return len(c.dirs) > 0 }

// delegatedCgroups makes the daemon's directories, and sweeps those of daemons
// that were killed. If it may not, the set is empty.
func delegatedCgroups() cgroupSet {
	c := cgroupSet{name: cgroupPrefix + strings.ToLower(rand.Text()[:12]), v2: cgroups.IsCgroup2UnifiedMode()}
	parents, err := c.parents()
	for i := 0; err == nil && i < len(parents); i++ {
		var dir *os.File
		if dir, err = c.makeDir(parents[i]); err == nil {
			c.dirs = append(c.dirs, dir)
		}
	}
	if err != nil {
		c.remove()
		link.Close(c.dirs)
		c.dirs = nil
	}
	return c
}

func (c cgroupSet) parents() ([]string, error) {
	if !c.v2 {
		memory, memoryErr := cgroups.GetOwnCgroupPath("memory")
		pids, pidsErr := cgroups.GetOwnCgroupPath("pids")
		return []string{memory, pids}, errors.Join(memoryErr, pidsErr)
	}
	paths, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	own := filepath.Join(cgroupRoot, paths[""])
	if filepath.Base(own) == cgroupLeaf {
		own = filepath.Dir(own)
	}
	if err = control(own); errors.Is(err, unix.EBUSY) {
		leaf := filepath.Join(own, cgroupLeaf)
		if err = os.MkdirAll(leaf, 0o755); err == nil {
			// It is still busy if other processes share the cgroup.
			if err = errors.Join(write(leaf, "cgroup.procs", "0"), control(own)); err != nil {
				_ = write(own, "cgroup.procs", "0")
				_ = os.Remove(leaf)
			}
		}
	}
	return []string{own}, err
}

func control(dir string) error { return write(dir, "cgroup.subtree_control", "+memory +pids") }

func write(dir, name, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(value)
	return err
}

func (c cgroupSet) makeDir(parent string) (dir *os.File, err error) {
	entries, _ := os.ReadDir(parent)
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), cgroupPrefix) {
			continue
		}
		if dead, err := lockDir(filepath.Join(parent, e.Name())); err == nil {
			cgroupSet{name: e.Name(), dirs: []*os.File{dead}}.remove()
			dead.Close()
		}
	}
	path := filepath.Join(parent, c.name)
	// Another daemon's sweep can take the directory before it is locked.
	for range 5 {
		if err = os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		if dir, err = lockDir(path); err != nil {
			continue
		}
		if _, err = os.Stat(path); err == nil && c.v2 {
			err = control(path)
		}
		if err == nil {
			return dir, nil
		}
		dir.Close()
	}
	_ = os.Remove(path)
	return nil, err
}

func lockDir(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

// confine puts the process pid into a new cgroup with these caps and no swap.
func (c cgroupSet) confine(name string, pid int, memory int64, pids int) error {
	if !c.usable() {
		return nil
	}
	for _, dir := range c.dirs {
		if err := unix.Mkdirat(int(dir.Fd()), name, 0o700); err != nil {
			return fmt.Errorf("make a cgroup: %w", err)
		}
		if err := write(fdPath(dir), name+"/cgroup.procs", strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	memoryDir, pidsDir := filepath.Join(fdPath(c.dirs[0]), name), filepath.Join(fdPath(c.dirs[len(c.dirs)-1]), name)
	// Init's own threads do not count against the command.
	current, err := os.ReadFile(filepath.Join(pidsDir, "pids.current"))
	if err != nil {
		return err
	}
	threads, err := strconv.Atoi(strings.TrimSpace(string(current)))
	limit := strconv.FormatInt(memory, 10)
	settings := [][2]string{{"memory.limit_in_bytes", limit}, {"memory.swappiness", "0"}, {"memory.memsw.limit_in_bytes", limit}}
	if c.v2 {
		settings = [][2]string{{"memory.max", limit}, {"memory.swap.max", "0"}}
	}
	for i, setting := range settings {
		// A kernel without swap accounting lacks the later files.
		if e := write(memoryDir, setting[0], setting[1]); i == 0 || !errors.Is(e, fs.ErrNotExist) {
			err = errors.Join(err, e)
		}
	}
	return errors.Join(err, write(pidsDir, "pids.max", strconv.Itoa(pids+threads)))
}

func (c cgroupSet) removeChild(name string) {
	for _, dir := range c.dirs {
		// What cannot go now goes with the daemon's directory, or in a sweep.
		_ = unix.Unlinkat(int(dir.Fd()), name, unix.AT_REMOVEDIR)
	}
}

func (c cgroupSet) remove() {
	for _, dir := range c.dirs {
		entries, _ := os.ReadDir(fdPath(dir))
		for _, e := range entries {
			if e.IsDir() {
				c.removeChild(e.Name())
			}
		}
	}
	c.removeChild("../" + c.name)
}

// fdPath is a path to f that works whatever has been mounted or renamed since.
func fdPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }
