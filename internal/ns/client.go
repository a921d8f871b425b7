package ns

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/policyfs"
)

// Launcher is the keeper's handle on the launcher process.
type Launcher struct {
	Features
	conn   *link.Conn
	exited chan struct{}

	mu      sync.Mutex
	seq     uint64
	waiting map[uint64]chan answer // nil once the link is down
}

type answer struct {
	reply
	files []*os.File
}

// ErrGone reports that the launcher has exited, and every sandbox with it.
var ErrGone = errors.New("the launcher has exited")

// Start starts the launcher. It must be called before the process gives up root
// or makes itself undumpable.
func Start(config Config) (*Launcher, error) {
	ours, theirs, err := link.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	conn, err := link.New(ours, fromLauncher)
	if err != nil {
		return nil, err
	}
	// As the first process of a PID namespace, the launcher cannot die, however
	// it is killed, without the kernel killing every sandbox.
	attributes := &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID}
	if config.Privileged = account.Privileged(); !config.Privileged {
		attributes.Cloneflags |= syscall.CLONE_NEWUSER
		attributes.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attributes.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	caps := delegatedCgroups()
	defer link.Close(caps.dirs)
	config.CgroupV2, config.CgroupName = caps.v2, caps.name
	// Its environment is empty because the keeper's may hold values.
	process := &exec.Cmd{
		Path: self, Args: []string{launcherName}, Env: []string{}, Dir: "/",
		Stderr: os.Stderr, ExtraFiles: []*os.File{theirs}, SysProcAttr: attributes,
	}
	if err := process.Start(); err != nil {
		caps.remove()
		conn.Close()
		return nil, noNamespaces(err)
	}
	theirs.Close()
	l := &Launcher{conn: conn, exited: make(chan struct{}), waiting: map[uint64]chan answer{}}
	go func() {
		// How it ended changes nothing: the daemon ends too.
		_ = process.Wait()
		close(l.exited)
	}()
	var first reply
	if err = link.Send(conn, config, caps.dirs...); err == nil {
		first, _, err = link.Receive[reply](conn)
	}
	if err != nil || first.Features == nil {
		l.Close()
		caps.remove()
		if first.Error != nil {
			return nil, first.Error
		}
		return nil, fmt.Errorf("%w: %w", ErrGone, err)
	}
	l.Features = *first.Features
	go l.receive()
	return l, nil
}

// Exited is closed when the launcher has exited.
func (l *Launcher) Exited() <-chan struct{} { return l.exited }

// Close ends the launcher and every sandbox, and waits for that.
func (l *Launcher) Close() {
	l.conn.Close()
	<-l.exited
}

func (l *Launcher) receive() {
	for {
		r, files, err := link.Receive[reply](l.conn)
		l.mu.Lock()
		waiter := l.waiting[r.Seq]
		delete(l.waiting, r.Seq)
		if err != nil || waiter == nil {
			for _, other := range l.waiting {
				close(other)
			}
			if waiter != nil {
				close(waiter)
			}
			l.waiting = nil
			l.mu.Unlock()
			l.conn.Close()
			return
		}
		l.mu.Unlock()
		waiter <- answer{r, files}
	}
}

// ask sends r and waits for a reply that comes with wantFiles files.
func (l *Launcher) ask(r request, wantFiles int) (answer, error) {
	waiter := make(chan answer, 1)
	l.mu.Lock()
	if l.waiting == nil {
		l.mu.Unlock()
		return answer{}, ErrGone
	}
	l.seq++
	r.Seq, l.waiting[l.seq] = l.seq, waiter
	l.mu.Unlock()
	if link.Send(l.conn, r) != nil {
		return answer{}, ErrGone
	}
	a, ok := <-waiter
	switch {
	case !ok:
		return a, ErrGone
	case a.Error != nil:
		return a, a.Error
	case len(a.files) != wantFiles && !a.Unwatched:
		link.Close(a.files)
		return a, errors.New("the launcher's reply is malformed")
	}
	return a, nil
}

// LoadPolicy has the policy read and checked. If the error is a
// policy.Problems there is still a watch, which the caller closes. There is none
// if the host is out of inotify instances or watches.
func (l *Launcher) LoadPolicy() (*policyfs.Snapshot, *policyfs.Watch, error) {
	a, err := l.ask(request{Load: true}, 1)
	if err != nil {
		return nil, nil, err
	}
	var watch *policyfs.Watch
	if !a.Unwatched {
		watch = &policyfs.Watch{File: a.files[0]}
	}
	if a.Snapshot == nil {
		return nil, watch, a.Problems
	}
	return a.Snapshot, watch, nil
}

// Open opens the file that is called name in the policy's Sources.
func (l *Launcher) Open(name string) (*os.File, error) {
	a, err := l.ask(request{Open: name}, 1)
	if err != nil {
		return nil, err
	}
	return a.files[0], nil
}

// Claim returns an unused sandbox that all of grants allow.
func (l *Launcher) Claim(grants []GrantRef) (*Sandbox, error) {
	a, err := l.ask(request{Claim: grants}, 1)
	if err != nil {
		return nil, err
	}
	conn, err := link.New(a.files[0], fromInitLimit)
	if err != nil {
		return nil, err
	}
	return &Sandbox{launcher: l, id: a.Sandbox, conn: conn}, nil
}
