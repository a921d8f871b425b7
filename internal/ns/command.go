package ns

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/link"
)

// A pending command has its files, directory and streams, and no process yet.
type pending struct {
	*Command
	program      string
	env          []string
	ours, theirs []*os.File // for the keeper; the command's three
}

// arrange does all for c that starts nothing.
func (p *initProcess) arrange(c *Command) (*pending, Trouble) {
	for _, f := range c.Files {
		if p.writeFile(f) != nil {
			return nil, CannotPrepare
		}
	}
	next := &pending{Command: c}
	var err error
	if next.ours, next.theirs, err = openStreams(c); err != nil || len(c.Argv) == 0 {
		return nil, CannotPrepare
	}
	if os.Chdir(c.Dir) != nil {
		return nil, NoDirectory
	}
	for _, entry := range c.Env {
		next.env = append(next.env, string(entry))
		if path, ok := bytes.CutPrefix(entry, []byte("PATH=")); ok && os.Setenv("PATH", string(path)) != nil {
			return nil, CannotPrepare
		}
	}
	next.program, err = exec.LookPath(c.Argv[0])
	return next, execTrouble(err)
}

func execTrouble(err error) Trouble {
	switch {
	case err == nil:
		return NoTrouble
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist):
		return NoProgram
	case errors.Is(err, unix.E2BIG):
		return ArgumentsTooLong
	}
	return CannotExecute
}

func (p *initProcess) start(c *pending) (pid int, trouble Trouble) {
	defer link.Close(c.ours)
	defer link.Close(c.theirs)
	pid, err := syscall.ForkExec(c.program, c.Argv, &syscall.ProcAttr{Env: c.env, Files: []uintptr{c.theirs[0].Fd(), c.theirs[1].Fd(), c.theirs[2].Fd()}})
	if err != nil {
		return 0, execTrouble(err)
	}
	if link.Send(p.conn, report{Started: true}, c.ours...) != nil {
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
