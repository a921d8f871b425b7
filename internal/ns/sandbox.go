package ns

import (
	"errors"
	"os"
	"time"

	"abadge-sandbox/internal/link"
)

// Sandbox is the keeper's handle on one claimed sandbox.
type Sandbox struct {
	launcher  *Launcher
	id        uint64
	conn      *link.Conn
	stdin     bool
	listeners int
	exit      *Exit // if the command never started
}

// Streams are the keeper's ends of a running command. The keeper closes them.
type Streams struct {
	Stdout, Stderr *os.File
	Stdin          *os.File   // if Command.Stdin
	Listeners      []*os.File // one for each of Command.Listen
}

// ErrLost reports that init ended without a word, as when it is killed.
var ErrLost = errors.New("the sandbox was lost")

// Prepare has init make all ready for command, and does not wait for that.
func (s *Sandbox) Prepare(command Command) error {
	s.stdin, s.listeners = command.Stdin, len(command.Listen)
	if link.Send(s.conn, order{Prepare: &command}) != nil {
		return ErrLost
	}
	return nil
}

// Start runs the prepared command. If there are no streams and no error, the
// command could not be started, and Wait says why.
func (s *Sandbox) Start() (*Streams, error) {
	if link.Send(s.conn, order{Start: true}) != nil {
		return nil, ErrLost
	}
	r, files, err := link.Receive[report](s.conn)
	pipes := 2
	if s.stdin {
		pipes++
	}
	if err != nil || !r.Started || len(files) != pipes+s.listeners {
		link.Close(files)
		if s.exit = r.Exit; err != nil || s.exit == nil {
			return nil, ErrLost
		}
		return nil, nil
	}
	streams := &Streams{Stdout: files[0], Stderr: files[1], Listeners: files[pipes:]}
	if s.stdin {
		streams.Stdin = files[2]
	}
	return streams, nil
}

// Wait returns when the command has ended and left no process.
func (s *Sandbox) Wait() (Exit, error) {
	if s.exit != nil {
		return *s.exit, nil
	}
	r, files, err := link.Receive[report](s.conn)
	link.Close(files)
	if err != nil || r.Exit == nil || r.Exit.Code < 0 || r.Exit.Code > 255 {
		return Exit{}, ErrLost
	}
	return *r.Exit, nil
}

// Unlink removes one of the command's Files. It must follow Start.
func (s *Sandbox) Unlink(path string) error {
	if err := s.conn.SetWriteDeadline(time.Now().Add(500 * time.Millisecond)); err != nil {
		return err
	}
	return link.Send(s.conn, order{Unlink: path})
}

// Kill returns when no process of the sandbox is left. It needs nothing of init.
// An error means that the launcher is gone, and took the sandbox with it.
func (s *Sandbox) Kill() error {
	_, err := s.launcher.ask(request{Kill: s.id}, 0)
	if err != nil {
		<-s.launcher.exited
	}
	return err
}

// Close lets go of the sandbox, whose init then exits.
func (s *Sandbox) Close() { s.conn.Close() }
