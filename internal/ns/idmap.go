package ns

import (
	"fmt"
	"math"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
)

// idmaps holds the user namespaces that idmapped mounts are described by. Each
// makes one account's files appear as one throw-away uid's. Uids are reused
// lowest first, so the same few are asked for again and again.
type idmaps struct {
	mu   sync.Mutex
	made map[idmapKey]*os.File
}

type idmapKey struct {
	owner account.ID
	uid   int
}

const maxIdmaps = 32

// get returns a descriptor of the caller's own.
func (m *idmaps) get(owner account.ID, uid int) (*os.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	key := idmapKey{owner, uid}
	if namespace := m.made[key]; namespace != nil {
		return duplicate(namespace)
	}
	// Only a process can make a namespace. It need not run: until it is reaped,
	// its namespace can be opened.
	holder, err := os.StartProcess(self, []string{holderName}, &os.ProcAttr{Env: []string{}, Sys: &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, UidMappings: swap(owner.UID, uid), GidMappings: swap(owner.GID, uid),
	}})
	if err != nil {
		return nil, noNamespaces(err)
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Pid))
	_ = holder.Kill()
	_, _ = holder.Wait()
	if err != nil {
		return nil, err
	}
	if m.made == nil {
		m.made = map[idmapKey]*os.File{}
	}
	for other, old := range m.made {
		if len(m.made) >= maxIdmaps {
			old.Close()
			delete(m.made, other)
		}
	}
	m.made[key] = namespace
	return duplicate(namespace)
}

func duplicate(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// swap exchanges two ids and leaves all others as they are. Leaving them out
// would not do: the kernel refuses to write a file whose group is unmapped.
func swap(a, b int) (ids []syscall.SysProcIDMap) {
	low, high := min(a, b), max(a, b)
	for _, m := range []syscall.SysProcIDMap{
		{ContainerID: 0, HostID: 0, Size: low},
		{ContainerID: low, HostID: high, Size: 1},
		{ContainerID: low + 1, HostID: low + 1, Size: high - low - 1},
		{ContainerID: high, HostID: low, Size: 1},
		{ContainerID: high + 1, HostID: high + 1, Size: math.MaxUint32 - high - 1},
	} {
		if m.Size > 0 {
			ids = append(ids, m)
		}
	}
	return ids
}
