package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/wire"
)

// canary is the value of most items. Nothing may ever show it.
const canary = "canary-7Kq2vXw9LmZp4RtB8nYc"

type mode string

const (
	multiUser  mode = "multi-user"
	singleUser mode = "single-user"
)

// A host is one installation in a temporary directory, with one agent, "builder".
type host struct {
	t         testing.TB
	mode      mode
	dir       string
	home      string
	workspace string
	ownerUID  int      // who runs the daemon and administrative commands
	agentUID  int      // who runs fronts
	agentKeys string   // more of [agent.builder]
	env       []string // more variables for every command

	daemon *exec.Cmd
	exited chan struct{}
	log    lockedBuffer
}

// eachMode runs test on a new host in each mode, in parallel with other tests.
func eachMode(t *testing.T, test func(t *testing.T, h *host)) {
	t.Parallel()
	for _, m := range []mode{multiUser, singleUser} {
		t.Run(string(m), func(t *testing.T) {
			t.Parallel()
			test(t, newHost(t, m))
		})
	}
}

// anyHost is for what does not depend on the mode.
func anyHost(t testing.TB) *host {
	if os.Geteuid() == 0 {
		return newHost(t, multiUser)
	}
	return newHost(t, singleUser)
}

func needRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root: run 'make test' with sudo available")
	}
}

// needProgram returns the path of a program that scripts/setup installs.
func needProgram(t testing.TB, name string) string {
	t.Helper()
	for _, dir := range []string{"/usr/bin", "/usr/sbin", "/usr/local/bin"} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path
		}
	}
	t.Skipf("needs %s: run 'scripts/setup test'", name)
	return ""
}

var lastUID atomic.Int64

// newUID returns a uid that no account or other test has.
func newUID() int { return 1_000_000 + os.Getpid()%10_000*10_000 + int(lastUID.Add(1)) }

// emptyHost makes the directories, and runs no command.
func emptyHost(t testing.TB, m mode) *host {
	t.Helper()
	if m == multiUser {
		needRoot(t)
	}
	dir, err := os.MkdirTemp("/tmp", "abadge-test-")
	must(t, err)
	h := &host{t: t, mode: m, dir: dir, home: dir + "/home", workspace: dir + "/work", agentUID: os.Geteuid()}
	t.Cleanup(func() {
		h.stop()
		if strings.Contains(h.log.String(), canary) {
			t.Error("the daemon logged a value")
		}
		if strings.Contains(h.log.String(), "DATA RACE") {
			t.Error("the race detector found a race in the daemon or a front")
		}
		for line := range strings.Lines(h.log.String()) {
			if t.Failed() && !strings.Contains(line, "[INFO]") {
				t.Log("daemon:", strings.TrimSpace(line))
			}
		}
		os.RemoveAll(dir)
	})
	if os.Geteuid() == 0 {
		h.agentUID = newUID()
	}
	if m == singleUser {
		h.ownerUID = h.agentUID
	}
	must(t, os.Chmod(dir, 0o755))
	h.mkdir(h.home, h.ownerUID)
	h.mkdir(h.workspace, h.agentUID)
	return h
}

// newHost also runs init. The daemon is not started.
func newHost(t testing.TB, m mode) *host {
	t.Helper()
	h := emptyHost(t, m)
	h.admin("init").ok()
	h.setPolicy("")
	return h
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h *host) chown(path string, uid int) {
	h.t.Helper()
	if os.Geteuid() == 0 {
		must(h.t, os.Lchown(path, uid, uid))
	}
}

func (h *host) mkdir(path string, uid int) {
	h.t.Helper()
	must(h.t, os.Mkdir(path, 0o755))
	h.chown(path, uid)
}

// write replaces a file in one step, and returns its path.
func (h *host) write(path, text string, uid int, perm os.FileMode) string {
	h.t.Helper()
	must(h.t, os.WriteFile(path+".new", []byte(text), perm))
	h.chown(path+".new", uid)
	must(h.t, os.Rename(path+".new", path))
	return path
}

// ownerFile writes a file for the operator, outside the workspace.
func (h *host) ownerFile(name, text string) string {
	h.t.Helper()
	return h.write(filepath.Join(h.home, name), text, h.ownerUID, 0o600)
}

// workFile writes a file of the agent's in the workspace.
func (h *host) workFile(name, text string) string {
	h.t.Helper()
	return h.write(filepath.Join(h.workspace, name), text, h.agentUID, 0o755)
}

// setPolicy saves a policy that has the agent "builder", followed by more.
func (h *host) setPolicy(more string) {
	h.t.Helper()
	h.ownerFile("policy.toml", fmt.Sprintf("[agent.builder]\nuser = \"%d\"\nworkspace = %q\n%s\n%s", h.agentUID, h.workspace, h.agentKeys, more))
}

// showTools lets sandboxes run probe. Call it before setPolicy.
func (h *host) showTools() { h.agentKeys = fmt.Sprintf("read = [%q]", toolsDir) }

// grant writes a table for the agent "builder".
func grant(name, level, item string, keys ...string) string {
	return fmt.Sprintf("[grant.%s]\nlevel = %q\nagent = \"builder\"\nitem = %q\n%s\n", name, level, item, strings.Join(keys, "\n"))
}

func (h *host) addItem(ref, value string, flags ...string) {
	h.t.Helper()
	h.adminWith(value, append([]string{"item", "add", ref}, flags...)...).ok()
}

// serve stores canary as the item "token", saves the policy, starts the daemon
// and connects a client.
func (h *host) serve(policy ...string) *client {
	h.t.Helper()
	h.addItem("token", canary)
	h.setPolicy(strings.Join(policy, "\n"))
	h.start()
	return h.connect()
}

// command prepares any program to run as uid, with a small fixed environment.
func (h *host) command(uid int, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = h.dir
	cmd.Env = append([]string{"PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME=" + h.dir, "ABADGE_SANDBOX_HOME=" + h.home}, h.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if uid != os.Geteuid() {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(uid)}
	}
	return cmd
}

// A result is a command that has ended.
type result struct {
	t              testing.TB
	name           string
	code           int
	stdout, stderr string
}

func (h *host) execute(cmd *exec.Cmd) result {
	h.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		h.t.Fatal(err)
	}
	r := result{h.t, strings.Join(cmd.Args[1:], " "), cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	if cmd.Path == binary && strings.Contains(r.stdout+r.stderr, canary) {
		h.t.Errorf("%s printed a value", r.name)
	}
	return r
}

// ok returns the output of a command that must have succeeded.
func (r result) ok() string {
	r.t.Helper()
	r.fails(0, "")
	return r.stdout
}

// fails checks the exit status, and that standard error holds text.
func (r result) fails(code int, text string) {
	r.t.Helper()
	if r.code != code || !strings.Contains(r.stderr, text) {
		r.t.Fatalf("%s: want exit %d and %q, got exit %d\n%s%s", r.name, code, text, r.code, r.stdout, r.stderr)
	}
}

// admin runs the binary as the store's owner.
func (h *host) admin(args ...string) result {
	h.t.Helper()
	return h.adminWith("", args...)
}

func (h *host) adminWith(stdin string, args ...string) result {
	h.t.Helper()
	cmd := h.command(h.ownerUID, binary, args...)
	cmd.Stdin = strings.NewReader(stdin)
	return h.execute(cmd)
}

// agent runs the binary as the agent, in the workspace.
func (h *host) agent(args ...string) result {
	h.t.Helper()
	return h.unconfined(binary, args...)
}

// unconfined runs a program as the agent, in the workspace, with no sandbox.
func (h *host) unconfined(program string, args ...string) result {
	h.t.Helper()
	cmd := h.command(h.agentUID, program, args...)
	cmd.Dir = h.workspace
	return h.execute(cmd)
}

// debug runs a command with the item "token" and shows its output, whatever the grant.
func (h *host) debug(argv ...string) result {
	h.t.Helper()
	return h.admin(append([]string{"run", "--agent", "builder", "--debug", "--item", "token", "--"}, argv...)...)
}

func (h *host) start() {
	h.t.Helper()
	h.startCommand(h.command(h.ownerUID, binary, "daemon"))
}

// startCommand runs daemon, which must come to serve this host's socket.
func (h *host) startCommand(daemon *exec.Cmd) {
	h.t.Helper()
	daemon.Stderr = &h.log
	exited := make(chan struct{})
	must(h.t, daemon.Start())
	h.daemon, h.exited = daemon, exited
	go func() {
		// The launcher shares the log's pipe, so this waits for it too.
		_ = daemon.Wait()
		close(exited)
	}()
	eventually(h.t, "the daemon serves", func() bool {
		select {
		case <-exited:
			h.t.Fatal("the daemon exited")
		default:
		}
		_, err := h.socket().Do(h.t.Context(), wire.Request{Op: wire.OpStatus})
		return err == nil
	})
}

// socket calls the keeper as the test's own account.
func (h *host) socket() *wire.Client { return &wire.Client{Sockets: []string{h.home + "/daemon.sock"}} }

func (h *host) stop() { h.signal(syscall.SIGTERM) }
func (h *host) kill() { h.signal(syscall.SIGKILL) }

func (h *host) signal(signal syscall.Signal) {
	if h.daemon == nil {
		return
	}
	// It may have exited already.
	_ = h.daemon.Process.Signal(signal)
	select {
	case <-h.exited:
	case <-time.After(patience):
		h.t.Error("the daemon did not stop")
		_ = h.daemon.Process.Kill()
	}
	h.daemon = nil
}

func (h *host) status() wire.Status {
	h.t.Helper()
	return decode[wire.Status](h.t, h.admin("status", "--json").ok())
}

// audit returns the rows that the flags select.
func (h *host) audit(flags ...string) (rows []audit.Row) {
	h.t.Helper()
	for line := range strings.Lines(h.admin(append([]string{"audit", "--json"}, flags...)...).ok()) {
		rows = append(rows, decode[audit.Row](h.t, line))
	}
	return rows
}

func decode[T any](t testing.TB, text string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return v
}

// patience is only ever used up by a test that fails. A slow guest needs more.
var patience = 30 * time.Second

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

type lockedBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (l *lockedBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.Write(p)
}

func (l *lockedBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.String()
}
