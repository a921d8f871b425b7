package ns

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/seccomp"
)

// An initProcess is PID 1 of one sandbox. It has the command's uid and no
// capabilities. When it exits, the kernel kills whatever is left.
type initProcess struct {
	setup
	conn      *link.Conn
	tmpfs     *os.Root // the sandbox's own files, writable
	workspace *os.File // the real one, if files are kept
}

// runInit returns only if it fails.
func runInit() {
	conn, err := link.New(os.NewFile(3, "link"), toInitLimit)
	if err != nil {
		return
	}
	p := &initProcess{conn: conn}
	if err := p.prepare(); err != nil {
		_ = link.Send(conn, report{Error: err.Error()})
		return
	}
	if link.Send(conn, report{Ready: true}) != nil {
		return
	}
	first, _, err := link.Receive[order](conn)
	if err != nil || first.Prepare == nil {
		return
	}
	command, trouble := p.arrange(first.Prepare)
	if second, _, err := link.Receive[order](conn); err != nil || !second.Start {
		return
	}
	exit := p.run(command, trouble)
	if link.Send(conn, report{Exit: &exit}) != nil {
		return
	}
	// Tearing the namespaces down would compete with the keeper's reply, so it
	// waits until obey sees the keeper hang up.
	select {}
}

// prepare does all that needs no command, while the sandbox waits in the pool.
func (p *initProcess) prepare() error {
	// Children inherit this. It leaves memory out of a core dump on hosts where
	// the limit below cannot be raised to 1.
	if err := os.WriteFile("/proc/self/coredump_filter", []byte("0"), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := account.Undumpable(); err != nil {
		return err
	}
	var files []*os.File
	var err error
	if p.setup, files, err = link.Receive[setup](p.conn); err != nil || len(files) == 0 {
		return errors.Join(errors.New("no setup"), err)
	}
	if p.tmpfs, err = os.OpenRoot(fdPath(files[0])); err != nil {
		return err
	}
	files[0].Close()
	if len(files) > 1 {
		p.workspace = files[1]
	}
	spareThreads()
	rehearse()
	// Filter last: it forbids setting the core limit.
	return errors.Join(ignoreSignals(), p.setLimits(), seccomp.Load(p.Filter))
}

// rehearse pays in the pool what a first use costs: page faults, and the JSON
// package learning the types. The results are of no interest.
func rehearse() {
	data, _ := json.Marshal(order{Prepare: &Command{Argv: []string{"x"}, Env: [][]byte{{0}}, Files: []File{{}}, Listen: []Address{{}}}})
	_ = json.Unmarshal(data, new(order))
	_, _ = json.Marshal(report{Exit: &Exit{}})
	_, _ = exec.LookPath("/")
	_, _ = syscall.ForkExec("/", []string{"x"}, nil)
}

// spareThreads leaves the runtime all the threads that it will need. Once the
// command has reached its process cap, failing to make one would be fatal.
func spareThreads() {
	var locked, done sync.WaitGroup
	const spare = 3
	locked.Add(spare)
	for range spare {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
}

// ignoreSignals removes the runtime's handlers. The kernel drops a signal that
// PID 1 has no handler for, and unlike SIG_IGN the command does not inherit that.
func ignoreSignals() error {
	var defaultAction [4]uint64
	for signal := unix.Signal(1); signal <= 64; signal++ {
		if signal == unix.SIGKILL || signal == unix.SIGSTOP {
			continue
		}
		if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(&defaultAction)), 0, 8, 0, 0); errno != 0 {
			return os.NewSyscallError("rt_sigaction", errno)
		}
	}
	return nil
}

func (p *initProcess) setLimits() error {
	// Pending signals also count against the owner of the namespace.
	limits := map[int]uint64{unix.RLIMIT_CORE: 1, unix.RLIMIT_SIGPENDING: 1024}
	if p.MaxPids != 0 {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		limits[unix.RLIMIT_NPROC], limits[unix.RLIMIT_DATA] = p.MaxPids+uint64(len(threads)), p.MaxMemory
	}
	for resource, value := range limits {
		var old unix.Rlimit
		if err := unix.Getrlimit(resource, &old); err != nil {
			return err
		}
		value = min(value, old.Max)
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: value, Max: value}); err != nil {
			return os.NewSyscallError("setrlimit", err)
		}
	}
	return nil
}

// obey serves the keeper's later orders, and ends the sandbox when it hangs up.
func (p *initProcess) obey() {
	for {
		o, _, err := link.Receive[order](p.conn)
		if err != nil || o.Unlink == "" {
			os.Exit(0)
		}
		if err := p.tmpfs.Remove(rootDir + o.Unlink); err != nil && !errors.Is(err, fs.ErrNotExist) {
			os.Exit(1)
		}
	}
}

// run starts c, unless there was trouble in arranging it, and sees it to its end.
func (p *initProcess) run(c *pending, trouble Trouble) Exit {
	var pid int
	if trouble == NoTrouble {
		pid, trouble = p.start(c)
	}
	go p.obey()
	switch trouble {
	case NoTrouble:
	case NoProgram:
		return Exit{127, trouble}
	default:
		return Exit{126, trouble}
	}
	exit := Exit{Code: reap(pid)}
	if exit.Code == 0 && len(c.Keep) > 0 {
		exit.Trouble = p.keep(c.Command)
	}
	return exit
}
