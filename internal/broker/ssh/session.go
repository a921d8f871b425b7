package ssh

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/mask"
)

const (
	// refusedStatus is a shell's status for a command that may not be run.
	refusedStatus = 126
	// pause is the silence after which output held for masking is sent.
	pause = 5 * time.Millisecond
)

var errOnlyCommands = errors.New("the grant allows only its ssh commands: no shell, terminal or subsystem")

// A session joins one channel of the client to one of the host.
type session struct {
	*Broker
	account        account
	masker         *mask.Masker
	client, remote ssh.Channel

	mu      sync.Mutex // held while a request is answered, so that the close comes after
	started bool
	wg      sync.WaitGroup
}

// text is the payload of an exec, subsystem or signal request.
type text struct{ Text string }

func (s *session) serve(channel ssh.NewChannel, upstream *ssh.Client) {
	remote, fromRemote, err := upstream.OpenChannel("session", nil)
	if err != nil {
		_ = channel.Reject(ssh.ConnectionFailed, broker.Prefix+s.account.Dest+" opened no session")
		return
	}
	client, fromClient, err := channel.Accept()
	if err != nil {
		go ssh.DiscardRequests(fromRemote)
		remote.Close()
		return
	}
	s.client, s.remote = client, remote
	s.wg.Go(func() { s.answer(fromRemote) })
	for req := range fromClient {
		s.mu.Lock()
		_ = req.Reply(s.request(req), nil)
		s.mu.Unlock()
	}
	// Without a terminal the host would leave the command running.
	_, _ = remote.SendRequest("signal", false, ssh.Marshal(text{string(ssh.SIGHUP)}))
	remote.Close()
	s.wg.Wait()
}

// request decides one request of the client. What is not named here is refused.
func (s *session) request(req *ssh.Request) bool {
	switch req.Type {
	case "exec", "shell", "subsystem":
		return !s.started && s.start(req)
	case "signal", "window-change":
	case "env", "pty-req", "break":
		// A variable can steer a listed program, and a terminal makes it start a pager.
		if s.rules.Restricted() {
			return false
		}
	case "auth-agent-req@openssh.com", "x11-req":
		s.host.Refuse(s.account.event(req.Type), errForwarding)
		return false
	default:
		return false
	}
	ok, _ := s.remote.SendRequest(req.Type, req.WantReply, req.Payload)
	return ok
}

func (s *session) start(req *ssh.Request) bool {
	var asked text
	event := s.account.event(req.Type)
	if req.Type != "shell" {
		if ssh.Unmarshal(req.Payload, &asked) != nil {
			return false
		}
		event.Action += " " + asked.Text
	}
	var payload []byte
	var err error
	switch {
	case req.Type == "exec":
		// The log has the line as it is sent, where blanks cannot push words past its limit.
		if asked.Text, err = command(s.rules, asked.Text); err == nil {
			event = s.account.event("exec " + asked.Text)
		}
		payload = ssh.Marshal(asked)
	case s.rules.Restricted():
		err = errOnlyCommands
	default:
		payload = req.Payload
	}
	if err == nil {
		err = s.host.Allow(event)
	}
	if err != nil {
		// Accepted and then failed, because a refused request can carry no reason.
		s.started = true
		message := s.host.Refuse(event, err)
		s.wg.Go(func() {
			fmt.Fprintln(s.client.Stderr(), message)
			s.finish("exit-status", ssh.Marshal(struct{ Status uint32 }{refusedStatus}))
		})
		return true
	}
	if s.started, _ = s.remote.SendRequest(req.Type, true, payload); s.started {
		s.wg.Go(func() {
			_, _ = io.Copy(s.remote, s.client)
			_ = s.remote.CloseWrite()
		})
	}
	return s.started
}

// answer passes the host's output and exit status to the client.
func (s *session) answer(requests <-chan *ssh.Request) {
	var exit ssh.Request
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		for req := range requests {
			if req.Type == "exit-status" || req.Type == "exit-signal" {
				exit = *req
			}
			_ = req.Reply(false, nil)
		}
	}()
	var stderr sync.WaitGroup
	stderr.Go(func() { copyMasked(s.client.Stderr(), s.remote.Stderr(), s.masker) })
	copyMasked(s.client, s.remote, s.masker)
	stderr.Wait()
	select {
	case <-closed:
		if exit.Type == "" {
			fmt.Fprintf(s.client.Stderr(), "%s%s gave no exit status; the outcome is unknown\n", broker.Prefix, s.account.Dest)
		}
	case <-time.After(10 * pause):
		// The command has closed its output and goes on.
	}
	_ = s.client.CloseWrite()
	<-closed
	s.finish(exit.Type, s.masker.Mask(exit.Payload))
}

// finish ends the client's channel. With no exit, ssh exits with 255.
func (s *session) finish(exit string, payload []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if exit != "" {
		_, _ = s.client.SendRequest(exit, false, payload)
	}
	s.client.Close()
}

// copyMasked copies until from ends. A prompt, git and sftp wait for an answer
// after half a line, so what the masker holds is sent when the host pauses.
func copyMasked(to io.Writer, from io.Reader, masker *mask.Masker) {
	var mu sync.Mutex
	w := masker.Writer(to)
	flush := func() {
		mu.Lock()
		defer mu.Unlock()
		_ = w.Close()
		w = masker.Writer(to)
	}
	timer := time.AfterFunc(time.Hour, flush)
	defer flush()
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		timer.Stop()
		if err != nil {
			return
		}
		mu.Lock()
		_, _ = w.Write(buf[:n]) // If the client has gone, serve closes from.
		mu.Unlock()
		timer.Reset(pause)
	}
}
