package ns

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/link"
)

// Throw-away uids come from a range that no convention allocates from. Each
// launcher takes a random block, so that several can share a host.
const (
	firstUID  = 0x70000000
	uidBlock  = 1 << 12
	uidBlocks = 0xff00
)

// A builder makes sandboxes.
type builder struct {
	privileged bool
	private    bool // of a private daemon, whose caller need not own the workspace
	noSwap     bool
	filter     []byte
	cgroups    cgroupSet
	idmaps     idmaps
	lastID     atomic.Uint64

	mu     sync.Mutex
	closed bool
	base   int
	inUse  [uidBlock]bool
	boxes  sync.WaitGroup
}

func newBuilder(privileged, private bool, filter []byte, caps cgroupSet) *builder {
	var random [4]byte
	_, _ = rand.Read(random[:])
	return &builder{
		privileged: privileged, private: private, filter: filter, cgroups: caps, noSwap: hasNoSwap(),
		base: firstUID + int(binary.BigEndian.Uint32(random[:])%uidBlocks)*uidBlock,
	}
}

// A box is one sandbox, as the launcher knows it.
type box struct {
	id     uint64
	key    string
	link   *os.File // to init
	stamps []stamp
	init   *libcontainer.Process
	dead   chan struct{} // closed when no process is left
	gone   chan struct{} // and when all else is cleaned up
}

// current reports whether b is alive and shows the host as it is now.
func (b *box) current() bool {
	select {
	case <-b.dead:
		return false
	default:
		return unchanged(b.stamps)
	}
}

func (b *box) kill() {
	// An error means that it is dead already.
	_ = b.init.Signal(unix.SIGKILL)
	<-b.dead
}

// discard ends a sandbox that was never claimed.
func (b *box) discard() {
	b.link.Close()
	b.kill()
}

// takeUID returns the host uid for one sandbox, and what gives it back.
func (b *builder) takeUID() (uid int, release func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.inUse {
		if b.inUse[i] || b.closed {
			continue
		}
		b.inUse[i] = true
		b.boxes.Add(1)
		if b.privileged {
			uid = b.base + i
		}
		return uid, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.inUse[i] = false
			b.boxes.Done()
		}, nil
	}
	return 0, nil, &Error{Public: "the host is running as many sandboxes as it can"}
}

// close kills every sandbox, made or half made, and waits until they are gone.
func (b *builder) close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	gone := make(chan struct{})
	go func() {
		b.boxes.Wait()
		close(gone)
	}()
	// Again and again, since a build in progress may yet start a process. Pid -1
	// is every other process of the launcher's own PID namespace.
	for deadline := time.Now().Add(5 * time.Second); os.Getpid() == 1 && time.Now().Before(deadline); {
		_ = unix.Kill(-1, unix.SIGKILL)
		select {
		case <-gone:
			return
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (b *builder) build(s spec) (_ *box, err error) {
	if s.MemoryIsSet && !b.cgroups.usable() {
		return nil, &Error{Public: "the grant sets memory, which needs a cgroup; " + cgroupCure}
	}
	uid, releaseUID, err := b.takeUID()
	if err != nil {
		return nil, err
	}
	x := &box{id: b.lastID.Add(1), key: s.key(), dead: make(chan struct{}), gone: make(chan struct{})}
	name := strconv.FormatUint(x.id, 10)
	tree, err := b.stage(name, s, uid)
	// Once libcontainer has copied the mounts, the launcher's own are not needed.
	defer tree.unstage()
	var container *libcontainer.Container
	if err == nil {
		x.stamps = tree.stamps
		container, err = b.start(name, x, tree.root, uid)
	}
	if err != nil {
		releaseUID()
		return nil, err
	}
	go func() {
		// Init's own exit status tells nothing that its reports did not.
		_, _ = x.init.Wait()
		close(x.dead)
		_ = container.Destroy()
		b.cgroups.removeChild(name)
		releaseUID()
		close(x.gone)
	}()
	if err := b.greet(name, x, s, tree); err != nil {
		x.discard()
		<-x.gone
		return nil, err
	}
	return x, nil
}

// start has libcontainer make the namespaces and run init in them.
func (b *builder) start(name string, x *box, root string, uid int) (*libcontainer.Container, error) {
	ours, theirs, err := link.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	only := []configs.IDMap{{ContainerID: 0, HostID: int64(uid), Size: 1}}
	container, err := libcontainer.Create(stateDir, name, &configs.Config{
		Rootfs:   root,
		Hostname: hostname,
		Namespaces: configs.Namespaces{
			{Type: configs.NEWUSER}, {Type: configs.NEWNS}, {Type: configs.NEWPID}, {Type: configs.NEWNET},
			{Type: configs.NEWIPC}, {Type: configs.NEWUTS}, {Type: configs.NEWCGROUP},
		},
		UIDMappings: only,
		GIDMappings: only,
		Mounts: []*configs.Mount{
			{Device: "proc", Source: "proc", Destination: "/proc", Flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC},
			// A bind on /dev tells libcontainer that it is complete.
			{Device: "bind", Source: root + "/dev", Destination: "/dev", Flags: unix.MS_BIND | unix.MS_REC},
		},
		RootPropagation: unix.MS_PRIVATE | unix.MS_REC,
		ReadonlyPaths:   []string{"/proc/sys"},
		MaskPaths:       []string{"/proc/keys"},
		Sysctl: map[string]string{
			"net.ipv4.ip_unprivileged_port_start": "0",
			// The kernel also charges these to the namespace's owner, which may be root.
			"user.max_inotify_instances": "4", "user.max_inotify_watches": "8192",
		},
		Capabilities:    &configs.Capabilities{},
		NoNewPrivileges: true,
		// The filter refuses the keyring calls, and keyrings count against a quota.
		NoNewKeyring: true,
		RootlessEUID: !b.privileged,
		// The launcher sees the cgroup tree read-only, so libcontainer leaves it to cgroupSet.
		RootlessCgroups: true,
		Cgroups:         &cgroups.Cgroup{Name: "abadge-sandbox.none", Rootless: true, Resources: &cgroups.Resources{}},
	})
	if err != nil {
		ours.Close()
		return nil, err
	}
	x.link, x.init = ours, &libcontainer.Process{
		Init: true, Args: []string{self, initName}, Cwd: "/", ExtraFiles: []*os.File{theirs},
		Env: []string{"HOME=/", "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
	}
	if err := container.Run(x.init); err != nil {
		ours.Close()
		if _, started := x.init.Pid(); started == nil && x.init.Signal(unix.SIGKILL) == nil {
			_, _ = x.init.Wait()
		}
		_ = container.Destroy()
		return nil, noSandbox(err)
	}
	return container, nil
}

// greet gives init its filter and files, waits until it is ready, and caps it.
func (b *builder) greet(name string, x *box, s spec, t *tree) error {
	borrowed, err := duplicate(x.link)
	if err != nil {
		return err
	}
	conn, err := link.New(borrowed, fromInitLimit)
	if err != nil {
		return err
	}
	defer conn.Close()
	message := setup{Filter: b.filter, MaxKept: s.Scratch}
	if !b.cgroups.usable() {
		message.MaxMemory, message.MaxPids = uint64(s.Memory), uint64(s.Pids)
	}
	// If init has failed already, the read below says so.
	_ = link.Send(conn, message, t.forInit...)
	r, _, err := link.Receive[report](conn)
	if err != nil || !r.Ready {
		return fmt.Errorf("init did not start: %w", errors.Join(err, errors.New(r.Error)))
	}
	pid, err := x.init.Pid()
	if err != nil {
		return err
	}
	return errors.Join(addAddresses(pid, s.addresses), b.cgroups.confine(name, pid, s.Memory, s.Pids))
}
