package ns

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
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
	if err != nil || first.Start == nil {
		return
	}
	exit := p.run(first.Start)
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
	data, _ := json.Marshal(order{Start: &Command{Argv: []string{"x"}, Env: [][]byte{{0}}, Files: []File{{}}, Listen: []Address{{}}}})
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

func (p *initProcess) run(c *Command) Exit {
	pid, trouble := p.start(c)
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
		exit.Trouble = p.keep(c)
	}
	return exit
}

func (p *initProcess) start(c *Command) (pid int, trouble Trouble) {
	for _, f := range c.Files {
		if p.writeFile(f) != nil {
			return 0, CannotPrepare
		}
	}
	ours, theirs, err := openStreams(c)
	defer link.Close(ours)
	defer link.Close(theirs)
	if err != nil || len(c.Argv) == 0 {
		return 0, CannotPrepare
	}
	if os.Chdir(c.Dir) != nil {
		return 0, NoDirectory
	}
	env := make([]string, len(c.Env))
	for i, entry := range c.Env {
		env[i] = string(entry)
		if path, ok := bytes.CutPrefix(entry, []byte("PATH=")); ok && os.Setenv("PATH", string(path)) != nil {
			return 0, CannotPrepare
		}
	}
	program, err := exec.LookPath(c.Argv[0])
	if err == nil {
		pid, err = syscall.ForkExec(program, c.Argv, &syscall.ProcAttr{Env: env, Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), theirs[2].Fd()}})
	}
	switch {
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist):
		return 0, NoProgram
	case errors.Is(err, unix.E2BIG):
		return 0, ArgumentsTooLong
	case err != nil:
		return 0, CannotExecute
	}
	if link.Send(p.conn, report{Started: true}, ours...) != nil {
		// The keeper is gone, which obey will find next.
		return 0, CannotPrepare
	}
	return pid, NoTrouble
}

func (p *initProcess) writeFile(f File) error {
	path := rootDir + f.Path
	if err := p.tmpfs.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	how := os.O_TRUNC
	if f.Append {
		how = os.O_APPEND
	}
	file, err := p.tmpfs.OpenFile(path, os.O_WRONLY|os.O_CREATE|how, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(f.Data)
	return errors.Join(err, file.Close())
}

// openStreams returns the files for the keeper, and the command's three. Init
// makes the pipes because /dev/stdout cannot reopen one that another uid made.
func openStreams(c *Command) (ours, theirs []*os.File, err error) {
	pipe := func(ourEnd int) *os.File {
		var fds [2]int
		if err = errors.Join(err, unix.Pipe2(fds[:], unix.O_CLOEXEC)); err != nil {
			return nil
		}
		err = unix.SetNonblock(fds[ourEnd], true)
		ours = append(ours, os.NewFile(uintptr(fds[ourEnd]), "pipe"))
		return os.NewFile(uintptr(fds[1-ourEnd]), "pipe")
	}
	theirs = []*os.File{os.Stdin, pipe(0), pipe(0)}
	if c.Stdin {
		theirs[0] = pipe(1)
	}
	for _, address := range c.Listen {
		listener, listenErr := listen(address)
		ours, err = append(ours, listener), errors.Join(err, listenErr)
	}
	return ours, theirs, err
}

// reap waits for the command, then kills and waits for all that it left.
func reap(command int) (code int) {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WALL, nil)
		if errors.Is(err, unix.ECHILD) {
			return code
		}
		if pid != command {
			continue
		}
		if code = status.ExitStatus(); status.Signaled() {
			code = 128 + int(status.Signal())
		}
		// ESRCH only says that it left nothing.
		_ = unix.Kill(-1, unix.SIGKILL)
	}
}
